// A conversation: its messages, the branch of them that is shown, and its settings, as this tab has them.
//
// Several tabs may have one conversation open. A tab stores only the fields of the record that it changed, and can't
// store a message whose stored `revision` is later than its own.

import * as database from "./database.js";
import { Draft } from "./drafts.js";
import { isHeldElsewhere, newId, tellOthers } from "./tabs.js";
import { MessageTree } from "./tree.js";

const TITLE_LENGTH = 80;
const MOST_MISSES = 2; // a busy tab may miss one check

// It fires "change" for every change, "added" for a new message, and "deleted" if another tab deleted it.
export class Conversation extends EventTarget {
  running = null; // the reply that this tab is receiving, as { message, controller }
  tree = new MessageTree();
  #changes = {}; // the record's fields that are not stored yet
  #misses = new WeakMap(); // for an unfinished reply, the checks in a row in which no tab said that it is receiving it
  #deleted = false;

  // `record` has an id, a title, the time `updated`, the shown branch's `leaf`, `model` and `settings`. It may have
  // `leftAt`, the time at which each leaf was last shown, and `cuts`: for a question, how many of the first messages
  // are left out from that question on.
  constructor(record, draft) {
    super();
    this.record = record;
    this.draft = draft;
  }

  static blank(model, settings, draft) {
    return new Conversation({ id: newId(), title: "", updated: 0, leaf: null, model, settings }, draft);
  }

  static async load(id) {
    const record = await database.load("conversations", id);
    if (!record) return null;
    const conversation = new Conversation(record, await Draft.load(id));
    conversation.#adopt(await database.loadMessages(id));
    return conversation;
  }

  // Takes in what other tabs have stored.
  async refresh() {
    if (!this.record.leaf || this.#deleted) return;
    const messages = await database.loadMessages(this.id);
    const record = await database.load("conversations", this.id);
    if (record) {
      this.record = { ...record, ...this.#changes };
      this.#adopt(messages);
      this.changed();
    } else if ((await database.wasDeleted(this.id)) && !this.#deleted) {
      this.delete(); // this tab may have added to it since
      this.dispatchEvent(new Event("deleted"));
    }
  }

  #adopt(stored) {
    const newer = stored.filter((each) => !this.tree.get(each.id) || isNewer(each, this.tree.get(each.id)));
    if (newer.some(({ id }) => id === this.running?.message.id)) this.running.controller.abort();
    this.tree.put(newer);
    // Version 0.2 stored one count, which was made for the shown branch.
    const question = this.record.leftOut && !this.record.cuts && this.branch.at(-2);
    if (question) this.record.cuts = this.#changes.cuts = { [question.id]: this.record.leftOut };
  }

  get id() {
    return this.record.id;
  }

  // The shown branch, from its first message on. Its last messages may have been stored before the record was.
  get branch() {
    const leaf = this.tree.get(this.record.leaf) ?? this.tree.all.at(-1);
    return leaf ? this.tree.pathTo(this.tree.lastReadUnder(leaf, this.record.leftAt)) : [];
  }

  // How many of a path's first messages the model is not sent. The last question is always sent.
  leftOutOf(path) {
    const { cuts = {} } = this.record;
    const count = cuts[path.findLast(({ id }) => id in cuts)?.id] ?? 0;
    return count <= path.length - 2 ? count : 0;
  }

  setLeftOut(path, count) {
    const question = path.findLast(({ role }) => role === "user");
    this.update({ cuts: { ...this.record.cuts, [question.id]: count } });
  }

  // Adds a message after `parent`, which is an id or null, and shows its branch.
  add(parent, fields) {
    const { leaf, updated } = this.record;
    const created = Math.max(Date.now(), updated + 1);
    const message = { id: newId(), conversation: this.id, parent, created, ...fields };
    const title = this.record.title || (message.content.trim() || message.attachments[0].name).slice(0, TITLE_LENGTH);
    this.tree.put([message]);
    database.save("messages", message);
    if (leaf) {
      this.update({ ...(parent === leaf ? {} : this.#leaving()), leaf: message.id, updated: created });
    } else {
      this.draft.update({ settings: null });
      this.draft = new Draft(this.id);
      database.save("conversations", Object.assign(this.record, { leaf: message.id, updated: created, title }));
    }
    this.dispatchEvent(new Event("added"));
    return message;
  }

  // Shows the branch through `message` that was read last.
  show(message) {
    this.update({ ...this.#leaving(), leaf: this.tree.lastReadUnder(message, this.record.leftAt).id });
  }

  #leaving() {
    return { leftAt: { ...this.record.leftAt, [this.record.leaf]: Date.now() } };
  }

  async update(fields) {
    Object.assign(this.record, fields);
    this.changed();
    if (!this.record.leaf || this.#deleted) return;
    const changes = { ...Object.assign(this.#changes, fields) };
    const outcome = await database.update("conversations", this.record, (stored) => ({ ...stored, ...changes }));
    if (outcome === "refused") this.refresh();
    if (outcome === "failed") return;
    for (const name of Object.keys(changes)) {
      if (this.#changes[name] === changes[name]) delete this.#changes[name];
    }
  }

  // Resolves to false if another tab has changed or deleted the message. That tab's version then takes its place.
  async saveMessage(message) {
    if (this.#deleted) return false;
    const merge = (stored) => {
      if (isNewer(stored, message)) return null;
      message.revision = revisionOf(stored) + 1;
      return message;
    };
    if ((await database.update("messages", message, merge)) !== "refused") return true;
    await this.refresh();
    return false;
  }

  // Tells whether this tab or another is receiving the reply.
  isGrowing(message) {
    const isAbandoned = this.#misses.get(message) >= MOST_MISSES;
    return this.running?.message === message || (message.state === "streaming" && !isAbandoned);
  }

  get isBusy() {
    return this.tree.all.some((message) => this.isGrowing(message));
  }

  // Finds out which unfinished replies were left by a tab that has closed.
  async checkOtherTabs() {
    for (const message of this.tree.all) {
      if (message.state !== "streaming" || message === this.running?.message) continue;
      const isHeld = await isHeldElsewhere(message.id);
      this.#misses.set(message, isHeld ? 0 : (this.#misses.get(message) ?? 0) + 1);
      this.changed();
    }
  }

  stop() {
    this.running?.controller.abort();
    tellOthers("stop", this.id);
  }

  changed() {
    this.dispatchEvent(new Event("change"));
  }

  delete() {
    this.#deleted = true;
    this.stop();
    return database.removeConversation(this.id);
  }
}

function revisionOf(message) {
  return message.revision ?? 0;
}

function isNewer(message, other) {
  return revisionOf(message) > revisionOf(other);
}
