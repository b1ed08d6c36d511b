// What has been typed in a conversation and not sent. Each tab has its own, so that no tab overwrites another's.

import * as database from "./database.js";
import { isHeldElsewhere, tabId } from "./tabs.js";

export class Draft {
  text = "";
  attachments = [];
  edits = {}; // by message id, each as { text, attachments, isOpen }
  settings = null; // of a new chat, which has no record of its own yet

  // `owner` is a conversation's id, or "new" for the chat that has no message yet.
  constructor(owner) {
    this.id = `${owner} ${tabId}`;
  }

  // Gives this tab's draft. A tab that has none takes over one that a closed tab left.
  static async load(owner) {
    const draft = new Draft(owner);
    const stored = await database.loadDrafts(owner);
    const own = stored.find(({ id }) => id === draft.id);
    if (own) return Object.assign(draft, own);
    for (const { id, ...fields } of stored) {
      const tab = id.split(" ")[1];
      if (tab && (await isHeldElsewhere(tab))) continue;
      if (await draft.update(fields)) database.remove("drafts", id);
      break;
    }
    return draft;
  }

  // Resolves to whether it was stored.
  update(fields) {
    Object.assign(this, fields);
    const isEmpty = !this.text && !this.attachments.length && !Object.keys(this.edits).length && !this.settings;
    return isEmpty ? database.remove("drafts", this.id) : database.save("drafts", { ...this });
  }

  updateEdit(id, fields) {
    this.update({ edits: { ...this.edits, [id]: { ...this.edits[id], ...fields } } });
  }

  dropEdit(id) {
    delete this.edits[id];
    this.update({});
  }

  closeEdits() {
    for (const id of Object.keys(this.edits)) this.updateEdit(id, { isOpen: false });
  }
}
