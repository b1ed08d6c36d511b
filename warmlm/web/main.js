// Starts the page, opens the conversation that the address names, and keeps it in step with the other tabs.

import { drawComposer, openComposer } from "./composer.js";
import { Conversation } from "./conversation.js";
import * as database from "./database.js";
import { defaults, loadDefaults, onDefaultsSavedElsewhere, saveDefaults } from "./defaults.js";
import { byId, focusComposer, isEscapeKey } from "./dom.js";
import { Draft } from "./drafts.js";
import { exportAll, exportMarkdown } from "./export.js";
import { drawPicker, onModelPicked } from "./models.js";
import { clearNotice, showNotice } from "./notices.js";
import { resumeAfterReload } from "./reply.js";
import { editSettings } from "./settings.js";
import { clearSearch, drawSidebar, isDrawerOpen, setDrawerOpen, startSidebar } from "./sidebar.js";
import { watchServer } from "./status.js";
import { onTold } from "./tabs.js";
import { drawTranscript, openTranscript } from "./transcript.js";

const visited = new Map(); // conversations by id; one that is out of view may still be receiving a reply
let newDraft = null;
let current = null;
let pendingFrame = 0;

function blankConversation() {
  return Conversation.blank(defaults.model, newDraft.settings ?? defaults.settings, newDraft);
}

async function openFromAddress() {
  const address = location.hash;
  const id = address.slice(1);
  const conversation = id && (visited.get(id) ?? (await Conversation.load(id)));
  if (address !== location.hash || conversation === current) return;
  if (id && !conversation) history.replaceState(null, "", location.pathname + location.search);
  open(conversation || blankConversation());
}

function open(conversation) {
  current = conversation;
  visited.set(current.id, current);
  current.addEventListener("change", drawSoon);
  current.addEventListener("added", onMessageAdded);
  current.addEventListener("deleted", onDeletedElsewhere);
  clearNotice("deleted");
  openTranscript(current);
  openComposer(current);
  resumeAfterReload(current);
  draw();
  drawSidebar(current.id);
  current.refresh(); // another tab may have written while it was loading
}

// A new chat gets its address with its first message, so that a reload finds it.
function onMessageAdded({ target: conversation }) {
  if (conversation === current) history.replaceState(null, "", `#${current.id}`);
  if (conversation.tree.all.length === 1) clearSearch();
  clearNotice("deleted");
  drawSidebar();
}

function drawSoon() {
  pendingFrame ||= requestAnimationFrame(draw);
}

// A change is drawn only once it has been committed, so a reload never takes back what was shown.
function draw() {
  pendingFrame = 0;
  if (!current) return;
  if (database.isCommitting()) return database.committed().then(drawSoon);
  document.title = [current.record.title, "warmlm"].filter(Boolean).join(" · ");
  drawPicker(current);
  drawTranscript();
  drawComposer();
}

// It waits for nothing, so that what is typed next can't land in the chat that was open.
function newChat() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  setDrawerOpen(false);
  clearSearch();
  byId("input").focus();
  if (current.record.leaf) open(blankConversation());
}

async function followDefaults() {
  await loadDefaults();
  if (!current.record.leaf && !newDraft.settings) current.update({ settings: defaults.settings });
}

function pickModel(model) {
  current.update({ model });
  clearNotice("composer");
  if (!current.record.leaf) saveDefaults({ model });
}

function saveSettings(settings, areDefaults) {
  current.update({ settings });
  if (!current.record.leaf) newDraft.update({ settings: areDefaults ? null : settings });
  if (areDefaults) saveDefaults({ settings });
  return database.committed();
}

async function deleteCurrent() {
  if (!confirm(`Delete "${current.record.title}"? This can't be undone.`)) return;
  const doomed = current;
  document.body.inert = true; // the chat stays in view until it is deleted, and nothing can be added to it
  await doomed.delete();
  document.body.inert = false;
  visited.delete(doomed.id);
  newChat();
  await database.retryFailedWrites();
  drawSidebar();
}

// What this tab's user was typing moves to a new chat.
function onDeletedElsewhere({ target: conversation }) {
  visited.delete(conversation.id);
  if (conversation !== current) return;
  const { text, attachments } = conversation.draft;
  const texts = [newDraft.text, text].filter(Boolean);
  newDraft.update({ text: texts.join("\n\n"), attachments: [...newDraft.attachments, ...attachments] });
  history.replaceState(null, "", location.pathname + location.search);
  open(blankConversation());
  showNotice("deleted", "That chat was deleted in another tab.");
}

// A tab that the browser had put to sleep was told nothing meanwhile.
function catchUp() {
  followDefaults();
  drawSidebar();
  for (const conversation of visited.values()) conversation.refresh();
}

function onStorageFailed({ detail: error }) {
  const cause = error?.name === "QuotaExceededError" ? "is full" : `can't be used (${error?.message})`;
  const text = `The browser's storage ${cause}, so recent messages will not outlast this tab. Export them, or delete other conversations.`;
  showNotice("storage", text, { "Export all": exportAll, "Save again": database.retryFailedWrites });
}

function onEscape(event) {
  if (event.defaultPrevented || document.querySelector("dialog[open]")) return;
  if (isDrawerOpen()) setDrawerOpen(false);
  else if (!event.target.matches("input, select, option")) current.stop(); // these have their own use for the key
}

database.storageEvents.addEventListener("failed", onStorageFailed);
database.storageEvents.addEventListener("recovered", () => clearNotice("storage"));
startSidebar({ open: focusComposer, export: () => exportMarkdown(current), delete: deleteCurrent });
watchServer(drawSoon);
await loadDefaults();
newDraft = await Draft.load("new");
await openFromAddress();

addEventListener("hashchange", openFromAddress);
addEventListener("focus", catchUp);
document.onvisibilitychange = () => document.hidden || catchUp();
document.onkeydown = (event) => {
  if (isEscapeKey(event)) onEscape(event);
};
onTold("messages", (id) => visited.get(id)?.refresh());
onTold("conversations", (id) => visited.get(id)?.refresh());
onTold("conversations", () => drawSidebar());
onDefaultsSavedElsewhere(followDefaults);
onTold("stop", (id) => visited.get(id)?.running?.controller.abort());
setInterval(() => current.checkOtherTabs(), 1000);
current.checkOtherTabs();
onModelPicked(pickModel);
byId("new").onclick = newChat;
byId("open-settings").onclick = () => editSettings(current, saveSettings);
