// Polls the server once a second. Shows its state in the header, and feeds the plots and the list of models.

import { byId, pause } from "./dom.js";
import { setModels } from "./models.js";
import { plotMetrics } from "./plots.js";
import { request } from "./server.js";

const TIMEOUT = 4000; // a frozen server accepts connections, and answers none

export let serverState = "busy"; // or "up", "locked" (it needs its key), "faulty" or "down"
let keyWasDeclined = false; // sending a message asks for it again
let waitingForContact = [];

// Resolves when the server next answers a request that needs the key.
export function nextContact() {
  return new Promise((resolve) => waitingForContact.push(resolve));
}

export async function watchServer(onPolled) {
  byId("enter-key").onclick = () => request("metrics", { mayAsk: true }).catch(() => null);
  while (true) {
    try {
      if (!document.hidden) await poll();
    } catch (error) {
      showStatus(error instanceof DOMException ? "The server is not answering" : "The server can't be reached", "down");
    }
    onPolled();
    await pause(1000);
  }
}

async function poll() {
  const health = await (await request("health", { timeout: TIMEOUT })).json();
  let metrics = await request("metrics", { timeout: TIMEOUT });
  if (metrics.status === 401) {
    showStatus("The server needs its key", "locked");
    if (!keyWasDeclined) metrics = await request("metrics", { timeout: TIMEOUT, mayAsk: true });
  }
  keyWasDeclined = metrics.status === 401;
  if (keyWasDeclined) return;
  if (health.status === "ok") showStatus(["Ready", health.kernels].filter(Boolean).join(" · "), "up");
  else if (health.status === "loading") showStatus("Loading the model", "busy");
  else showStatus(health.reason ?? health.status, "faulty");

  if (!metrics.ok) return;
  plotMetrics(await metrics.json());
  for (const resolve of waitingForContact) resolve();
  waitingForContact = [];

  const models = await request("v1/models", { timeout: TIMEOUT });
  if (models.ok) setModels((await models.json()).data, health.status !== "loading");
}

function showStatus(text, state) {
  const status = byId("status");
  if (status.textContent !== text) status.textContent = text; // a screen reader announces every write
  status.className = serverState = state;
  byId("enter-key").hidden = state !== "locked";
  document.body.classList.toggle("offline", state === "down" || state === "locked");
}
