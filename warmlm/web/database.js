// Keeps records in the browser's IndexedDB, and remembers the writes that failed so that they can be tried again.
//
// The stores are "conversations", "messages" and "drafts". A message is a record of its own, so that a growing reply
// rewrites nothing else, and two tabs never overwrite each other's messages.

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
const unsaved = new Map(); // by store and id

async function transact(name, mode, act) {
  const transaction = (await opened).transaction(name, mode);
  const request = act(transaction.objectStore(name));
  transaction.commit(); // at once, in case the page is about to close
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function report(error) {
  storageEvents.dispatchEvent(new CustomEvent("failed", { detail: error }));
}

// Gives what is stored, with the unsaved records in place of their older copies.
async function read(name, act, matches) {
  const stored = (await transact(name, "readonly", act).catch(report)) ?? [];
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

export async function save(name, record) {
  const key = `${name} ${record.id}`;
  try {
    await transact(name, "readwrite", (store) => store.put(record));
    settle(key);
  } catch (error) {
    const isFirstFailure = !unsaved.has(key);
    unsaved.set(key, { store: name, record });
    if (isFirstFailure) report(error);
  }
}

export async function remove(name, id) {
  await transact(name, "readwrite", (store) => store.delete(id)).catch(report);
  settle(`${name} ${id}`);
}

function settle(key) {
  if (unsaved.delete(key) && !unsaved.size) storageEvents.dispatchEvent(new Event("recovered"));
}

export async function retryFailedWrites() {
  await Promise.all([...unsaved.values()].map(({ store, record }) => save(store, record)));
}
