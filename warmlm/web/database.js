// Keeps records in the browser's IndexedDB, tells the other tabs of each write, and can try a failed write again.
//
// The stores are "conversations", "messages" and "drafts". A message is a record of its own, so that a growing reply
// rewrites nothing else.
//
// The browser aborts open transactions when the page closes or reloads. So a change is shown as done only once it has
// been committed, and the browser asks before it closes a page that has an uncommitted change.

import { tellOthers } from "./tabs.js";

const STORES = ["conversations", "messages", "drafts"];

const opened = new Promise((resolve, reject) => {
  const opening = indexedDB.open("warmlm", 1);
  opening.onupgradeneeded = () => {
    const database = opening.result;
    database.createObjectStore("conversations", { keyPath: "id" });
    database.createObjectStore("messages", { keyPath: "id" }).createIndex("conversation", "conversation");
    database.createObjectStore("drafts", { keyPath: "id" });
  };
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

// It fires "failed", with the error as its detail, and "recovered" once nothing is left unsaved.
export const storageEvents = new EventTarget();
const unsaved = new Map(); // the writes that failed, by store and id
const neverStored = new Set(); // such a record is missing from its store, and yet was not deleted
const uncommitted = new Map(); // the open transactions' promises, each with the name of the first store that it writes

addEventListener("beforeunload", (event) => {
  if (uncommitted.size || unsaved.size) event.preventDefault();
});

// Tells whether a conversation or a message has a change that is being written.
export function isCommitting() {
  return [...uncommitted.values()].some((name) => name !== "drafts");
}

// Resolves once the writes so far have been committed, or have failed.
export function committed() {
  return Promise.allSettled(uncommitted.keys());
}

function commit(names, act) {
  const writing = transact(names, "readwrite", act).finally(() => uncommitted.delete(writing));
  uncommitted.set(writing, names[0]);
  return writing;
}

// Calls `act` with the named stores, and resolves to the result of the request that it returns.
// A write locks every store, so that writes commit in order: a draft is removed only after its message is stored.
async function transact(names, mode, act) {
  const transaction = (await opened).transaction(mode === "readwrite" ? STORES : names, mode);
  const request = act(...names.map((name) => transaction.objectStore(name)));
  return new Promise((resolve, reject) => {
    // After commit(), WebKit completes a transaction whose request failed, as an image's does in a private window.
    transaction.oncomplete = () => (request?.error ? reject(request.error) : resolve(request?.result));
    transaction.onabort = () => reject(transaction.error);
  });
}

function report(error) {
  storageEvents.dispatchEvent(new CustomEvent("failed", { detail: error }));
}

// Gives what is stored, with the unsaved records in place of their older copies.
async function read(name, act, matches) {
  const stored = (await transact([name], "readonly", act).catch(report)) ?? [];
  const records = new Map(stored.map((record) => [record.id, record]));
  for (const { store, record } of unsaved.values()) {
    if (store === name && matches(record)) records.set(record.id, record);
  }
  return [...records.values()];
}

export function loadAll(name) {
  return read(name, (store) => store.getAll(), () => true);
}

export async function load(name, id) {
  const [record] = await read(name, (store) => store.getAll(id), (each) => each.id === id);
  return record;
}

export function loadMessages(conversationId) {
  const act = (store) => store.index("conversation").getAll(conversationId);
  return read("messages", act, (message) => message.conversation === conversationId);
}

// A draft's id is its owner's, which a space and a tab's id may follow.
function draftsOf(owner) {
  return IDBKeyRange.bound(owner, `${owner}!`);
}

export function loadDrafts(owner) {
  return read("drafts", (store) => store.getAll(draftsOf(owner)), ({ id }) => draftsOf(owner).includes(id));
}

// A read that fails is no sign of a deletion.
export async function wasDeleted(conversationId) {
  if (neverStored.has(`conversations ${conversationId}`)) return false;
  return (await transact(["conversations"], "readonly", (store) => store.count(conversationId)).catch(report)) === 0;
}

// Resolves to whether the transaction completed.
async function write(name, record, act) {
  const key = `${name} ${record.id}`;
  const isProgress = record.state === "streaming"; // a growing reply goes on after a reload, so nothing waits for this
  try {
    await (isProgress ? transact([name], "readwrite", act) : commit([name], act));
  } catch (error) {
    const isFirstFailure = !unsaved.has(key);
    unsaved.set(key, { store: name, record, act });
    if (isFirstFailure) report(error);
    return false;
  }
  settle(key);
  tellOthers(name, record.conversation ?? record.id);
  return true;
}

// Stores a record that no other tab can have changed.
export function save(name, record) {
  neverStored.add(`${name} ${record.id}`);
  return write(name, record, (store) => {
    const request = store.put(record);
    store.transaction.commit(); // at once, in case the page is about to close
    return request;
  });
}

// Sets some fields of a record, which it makes if there is none.
export function setFields(name, fields) {
  return write(name, fields, (store) => {
    store.get(fields.id).onsuccess = ({ target: { result: stored } }) => store.put({ ...stored, ...fields });
  });
}

// Stores what `merge` makes of the stored record, unless that is null. A deleted record stays deleted.
// Resolves to "saved", "refused" or "failed".
export async function update(name, record, merge) {
  let outcome = "refused";
  const completed = await write(name, record, (store) => {
    store.get(record.id).onsuccess = ({ target: { result: stored } }) => {
      const merged = stored ? merge(stored) : neverStored.has(`${name} ${record.id}`) && record;
      if (!merged) return;
      store.put(merged);
      outcome = "saved";
    };
  });
  return completed ? outcome : "failed";
}

export async function remove(name, id) {
  await commit([name], (store) => store.delete(id)).catch(report);
  settle(`${name} ${id}`);
}

// Removes all that any tab stored for a conversation, in one transaction.
export async function removeConversation(id) {
  await commit(STORES, (conversations, messages, drafts) => {
    conversations.delete(id);
    drafts.delete(draftsOf(id));
    messages.index("conversation").getAllKeys(id).onsuccess = ({ target }) => {
      for (const key of target.result) messages.delete(key);
    };
  }).catch(report);
  for (const [key, { record }] of unsaved) {
    if (record.conversation === id || draftsOf(id).includes(record.id)) settle(key);
  }
  tellOthers("conversations", id);
}

function settle(key) {
  neverStored.delete(key);
  if (unsaved.delete(key) && !unsaved.size) storageEvents.dispatchEvent(new Event("recovered"));
}

export async function retryFailedWrites() {
  await Promise.all([...unsaved.values()].map(({ store, record, act }) => write(store, record, act)));
}
