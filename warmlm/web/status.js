// Polls the server once a second. Shows its state in the header, and feeds the plots and the model picker.

import { byId, pause } from "./dom.js";
import { showModels } from "./models.js";
import { plotMetrics } from "./plots.js";
import { request } from "./server.js";

const TIMEOUT = 4000; // a frozen server accepts connections, and answers none

let keyWasDeclined = false; // sending a message asks for it again
let waitingForContact = [];

// Resolves when the server next answers a request that needs the key.
export function nextContact() {
  return new Promise((resolve) => waitingForContact.push(resolve));
}

export async function watchServer() {
  while (true) {
    try {
      if (!document.hidden) await poll();
    } catch (error) {
      showStatus(error.name === "TimeoutError" ? "The server is not answering" : "The server can't be reached", "down");
    }
    await pause(1000);
  }
}

async function poll() {
  const health = await (await request("health", { timeout: TIMEOUT })).json();
  if (health.status === "ok") showStatus(["Ready", health.kernels].filter(Boolean).join(" · "), "up");
  else if (health.status === "loading") showStatus("Loading the model", "busy");
  else showStatus(health.reason ?? health.status, "down");

  const metrics = await request("metrics", { timeout: TIMEOUT, mayAsk: !keyWasDeclined });
  keyWasDeclined = metrics.status === 401;
  if (!metrics.ok) return;
  plotMetrics(await metrics.json());
  for (const resolve of waitingForContact) resolve();
  waitingForContact = [];

  const models = await request("v1/models", { timeout: TIMEOUT });
  if (models.ok) showModels((await models.json()).data);
}

function showStatus(text, state) {
  const status = byId("status");
  if (status.textContent !== text) status.textContent = text; // a screen reader announces every write
  status.className = state;
  document.body.classList.toggle("offline", state === "down");
}
