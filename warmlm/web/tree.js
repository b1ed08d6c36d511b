// The messages of one conversation, as a tree. An edit or a regenerated reply starts a branch.
//
// A message has an id, its `conversation` and `parent`, a `created` time, a `role` and `content`. A user's also has
// `attachments`. reply.js lists what a reply has.

export class MessageTree {
  #byId = new Map(); // oldest first

  get all() {
    return [...this.#byId.values()];
  }

  get(id) {
    return this.#byId.get(id);
  }

  // Each message takes the place of any that has its id.
  put(messages) {
    const sorted = [...this.all, ...messages].sort((a, b) => a.created - b.created);
    this.#byId = new Map(sorted.map((message) => [message.id, message]));
  }

  pathTo(last) {
    const path = [];
    for (let message = last; message; message = this.get(message.parent)) path.push(message);
    return path.reverse();
  }

  // The message and its alternatives, oldest first.
  versionsOf(message) {
    return this.all.filter((other) => other.parent === message.parent);
  }

  // Of the leaves under `top`, the one that was read last. `leftAt` has the time at which the reader left each.
  lastReadUnder(top, leftAt = {}) {
    const family = new Set([top.id]);
    const leaves = new Map([[top.id, top]]);
    for (const message of this.#byId.values()) {
      if (!family.has(message.parent)) continue;
      family.add(message.id);
      leaves.delete(message.parent);
      leaves.set(message.id, message);
    }
    const readAt = ({ id, created }) => leftAt[id] ?? created;
    return [...leaves.values()].sort((a, b) => readAt(a) - readAt(b)).at(-1);
  }
}
