// Starts the page, and opens the conversation that the address names.

import { drawComposer, openComposer } from "./composer.js";
import { Conversation } from "./conversation.js";
import * as database from "./database.js";
import { byId } from "./dom.js";
import { exportAll, exportMarkdown } from "./export.js";
import { onModelPicked, selectModel } from "./models.js";
import { clearNotice, showNotice } from "./notices.js";
import { resumeAfterReload } from "./reply.js";
import { editSettings } from "./settings.js";
import { drawSidebar, setDrawerOpen, startSidebar } from "./sidebar.js";
import { watchServer } from "./status.js";
import { drawTranscript, openTranscript } from "./transcript.js";

const DEFAULTS = "defaults"; // the id of the draft that holds a new chat's model and settings
const visited = new Map(); // conversations by id; one that is out of view may still be receiving a reply
let current = null;
let pendingFrame = 0;

// A conversation at rest is read again, since another tab may have added to it.
async function find(id) {
  const known = visited.get(id);
  return known && (known === current || known.running) ? known : Conversation.load(id);
}

async function blankConversation() {
  const defaults = await database.load("drafts", DEFAULTS);
  return Conversation.blank(defaults?.model, defaults?.settings ?? {});
}

async function openFromAddress() {
  const address = location.hash;
  const conversation = (address && (await find(address.slice(1)))) || (await blankConversation());
  if (address !== location.hash || conversation === current) return;
  if (current && !current.running) visited.delete(current.id);
  current = conversation;
  visited.set(current.id, current);
  current.addEventListener("change", drawSoon);
  current.addEventListener("added", onMessageAdded);
  selectModel(current.record.model);
  openTranscript(current);
  openComposer(current);
  resumeAfterReload(current);
  draw();
  drawSidebar(current.id);
}

// A new chat gets its address with its first message, so that a reload finds it.
function onMessageAdded({ target: conversation }) {
  if (conversation === current) history.replaceState(null, "", `#${current.id}`);
  drawSidebar();
}

function drawSoon() {
  pendingFrame ||= requestAnimationFrame(draw);
}

function draw() {
  pendingFrame = 0;
  document.title = [current.record.title, "warmlm"].filter(Boolean).join(" · ");
  drawTranscript();
  drawComposer();
}

function newChat() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  setDrawerOpen(false);
  byId("input").focus();
  if (current.record.leaf) openFromAddress();
}

function changeSettings(fields) {
  current.update(fields);
  const { model, settings } = current.record;
  database.save("drafts", { id: DEFAULTS, model, settings });
}

async function deleteCurrent() {
  if (!confirm(`Delete "${current.record.title}"? This can't be undone.`)) return;
  visited.delete(current.id);
  await current.delete();
  newChat();
  await database.retryFailedWrites();
  drawSidebar();
}

function onStorageFailed({ detail: error }) {
  const cause = error?.name === "QuotaExceededError" ? "is full" : `can't be used (${error?.message})`;
  const text = `The browser's storage ${cause}, so recent messages will not outlast this tab. Export them, or delete other conversations.`;
  showNotice("storage", text, { "Export all": exportAll, "Save again": database.retryFailedWrites });
}

database.storageEvents.addEventListener("failed", onStorageFailed);
database.storageEvents.addEventListener("recovered", () => clearNotice("storage"));
startSidebar({ export: () => exportMarkdown(current), delete: deleteCurrent });
watchServer();
await openFromAddress();

addEventListener("hashchange", openFromAddress);
onModelPicked((model) => changeSettings({ model }));
byId("new").onclick = newChat;
byId("open-settings").onclick = () => editSettings(current.record.settings, (settings) => changeSettings({ settings }));
document.onkeydown = (event) => {
  if (event.key !== "Escape" || event.defaultPrevented || document.querySelector("dialog[open]")) return;
  if (document.body.classList.contains("drawer-open")) setDrawerOpen(false);
  else current.running?.controller.abort();
};
