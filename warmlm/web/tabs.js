// Lets the page's tabs talk to each other.

const ANSWER_TIME = 500; // milliseconds
const channel = new BroadcastChannel("warmlm");

// crypto.randomUUID is missing from a page that is served without TLS, off this machine.
export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

// The id outlasts a reload. It is stored only meanwhile, since a duplicated tab gets a copy of sessionStorage.
export const tabId = sessionStorage.tab ?? newId();
delete sessionStorage.tab;
addEventListener("pagehide", () => (sessionStorage.tab = tabId));
addEventListener("pageshow", () => delete sessionStorage.tab);

export function tellOthers(topic, detail) {
  channel.postMessage({ topic, detail });
}

export function onTold(topic, listener, signal) {
  channel.addEventListener("message", ({ data }) => data.topic === topic && listener(data.detail), { signal });
}

// This tab's own id, and those of the replies that it is receiving. Web Locks would need TLS too.
export const held = new Set([tabId]);
onTold("who holds", (id) => held.has(id) && tellOthers("held", id));

export function isHeldElsewhere(id) {
  return new Promise((resolve) => {
    const timeout = AbortSignal.timeout(ANSWER_TIME);
    timeout.onabort = () => resolve(false);
    onTold("held", (answer) => answer === id && resolve(true), timeout);
    tellOthers("who holds", id);
  });
}
