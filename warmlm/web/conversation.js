// A conversation is a tree of messages. An edit or a regenerated reply starts a branch, and one branch is shown.
//
// A message has an id, its `conversation` and `parent`, a `created` time, a `role` and `content`. A user's also has
// `attachments`. A reply has `reasoning`, its `model`, `figures`, an `error`, and a `state`: "streaming", "done",
// "stopped", "cut" (by a length limit), "overflow" (the prompt did not fit the context) or "failed".

import * as database from "./database.js";

const TITLE_LENGTH = 80;

// crypto.randomUUID is missing from a page that is served without TLS, off this machine.
function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

// It fires "change" for every change, and "added" for a new message.
export class Conversation extends EventTarget {
  running = null; // the reply under way, as { message, controller }
  #messages; // by id, oldest first
  #deleted = false;

  // `record` has an id, a title, the time `updated`, the shown branch's `leaf`, `model`, `settings` and `leftOut`.
  constructor(record, messages = []) {
    super();
    this.record = record;
    const sorted = messages.toSorted((a, b) => a.created - b.created);
    this.#messages = new Map(sorted.map((message) => [message.id, message]));
  }

  static blank(model, settings) {
    return new Conversation({ id: newId(), title: "", updated: 0, leaf: null, leftOut: 0, model, settings });
  }

  static async load(id) {
    const record = await database.load("conversations", id);
    return record && new Conversation(record, await database.loadMessages(id));
  }

  get id() {
    return this.record.id;
  }

  get messages() {
    return [...this.#messages.values()];
  }

  // The shown branch, from its first message on. If its leaf was never saved, the newest message stands in.
  get branch() {
    return this.pathTo(this.#messages.get(this.record.leaf) ?? this.messages.at(-1));
  }

  // How many of the branch's first messages the model is not sent. The last question is always sent.
  get leftOut() {
    return this.record.leftOut <= this.branch.length - 2 ? this.record.leftOut : 0;
  }

  pathTo(last) {
    const path = [];
    for (let message = last; message; message = this.#messages.get(message.parent)) path.push(message);
    return path.reverse();
  }

  // The message and its alternatives, oldest first.
  versionsOf(message) {
    return this.messages.filter((other) => other.parent === message.parent);
  }

  // Adds a message after `parent`, which is an id or null, and shows its branch.
  add(parent, fields) {
    const created = Math.max(Date.now(), this.record.updated + 1);
    const message = { id: newId(), conversation: this.id, parent, created, ...fields };
    this.#messages.set(message.id, message);
    const title = this.record.title || (message.content.trim() || message.attachments[0].name).slice(0, TITLE_LENGTH);
    this.saveMessage(message);
    this.update({ leaf: message.id, updated: created, title });
    this.dispatchEvent(new Event("added"));
    return message;
  }

  // Shows the branch through `message` that was added to last.
  show(message) {
    const descendants = new Set([message.id]);
    for (const other of this.#messages.values()) {
      if (descendants.has(other.parent)) descendants.add(other.id);
    }
    this.update({ leaf: [...descendants].at(-1) });
  }

  // Leaves out half of the turns that are still sent. One large step keeps the prefix cache useful for many turns.
  leaveOutOlderHalf() {
    const turns = Math.floor((this.branch.length - this.leftOut) / 2);
    this.update({ leftOut: this.leftOut + 2 * Math.floor(turns / 2) });
  }

  update(fields) {
    Object.assign(this.record, fields);
    this.changed();
    if (this.#messages.size && !this.#deleted) database.save("conversations", this.record);
  }

  saveMessage(message) {
    if (!this.#deleted) database.save("messages", message);
  }

  changed() {
    this.dispatchEvent(new Event("change"));
  }

  async delete() {
    this.#deleted = true;
    this.running?.controller.abort();
    await Promise.all(this.messages.map((message) => database.remove("messages", message.id)));
    await database.remove("drafts", this.id);
    await database.remove("conversations", this.id);
  }
}
