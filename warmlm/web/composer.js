// The box in which a message is written. Its draft, with any pasted or dropped files, outlasts a reload.

import { readAttachment, showAttachments } from "./attachments.js";
import * as database from "./database.js";
import { byId, isSendKey } from "./dom.js";
import { selectedModelMayReadImages } from "./models.js";
import { clearNotice, showNotice } from "./notices.js";
import { ask } from "./reply.js";

const MAX_ATTACHMENTS = 16;
const DOUBLE_CLICK = 500; // milliseconds

const input = byId("input");
const sendButton = byId("send");
const stopButton = byId("stop");
let conversation = null;
let attachments = [];

// All conversations that have no message yet share one draft.
function draftId() {
  return conversation.record.leaf ? conversation.id : "new";
}

export async function openComposer(next) {
  if (conversation) input.value = ""; // before the first one opens, the user may have typed already
  conversation = next;
  attachments = [];
  const draft = await database.load("drafts", draftId());
  if (conversation !== next) return;
  input.value ||= draft?.text ?? "";
  attachments = draft?.attachments ?? [];
  drawAttachments();
}

export function drawComposer() {
  const running = Boolean(conversation.running);
  const hadFocus = [sendButton, stopButton].includes(document.activeElement);
  if (running === sendButton.hidden) return;
  sendButton.hidden = running;
  stopButton.hidden = !running;
  if (hadFocus) input.focus();
}

function drawAttachments() {
  showAttachments(byId("attached"), attachments, (removed) => {
    attachments = attachments.filter((each) => each !== removed);
    drawAttachments();
    saveDraft();
  });
}

function saveDraft() {
  if (!conversation) return;
  if (input.value || attachments.length) database.save("drafts", { id: draftId(), text: input.value, attachments });
  else database.remove("drafts", draftId());
}

function send() {
  if (!conversation || conversation.running || !(input.value.trim() || attachments.length)) return;
  database.remove("drafts", draftId());
  ask(conversation, conversation.branch.at(-1)?.id ?? null, input.value, attachments);
  input.value = "";
  attachments = [];
  drawAttachments();
  clearNotice("attachments");
  // Stop takes the place of Send, so the second click of a double click would land on it.
  stopButton.disabled = true;
  setTimeout(() => (stopButton.disabled = false), DOUBLE_CLICK);
}

async function attach(files) {
  const problems = new Set();
  for (const file of files) {
    try {
      if (attachments.length >= MAX_ATTACHMENTS) throw new Error(`A message may have ${MAX_ATTACHMENTS} files at most.`);
      const attachment = await readAttachment(file, selectedModelMayReadImages());
      attachments = [...attachments, attachment];
    } catch (error) {
      problems.add(error instanceof DOMException ? `${file.name} can't be read; it may be a folder.` : error.message);
    }
  }
  if (problems.size) showNotice("attachments", [...problems].join(" "));
  else clearNotice("attachments");
  drawAttachments();
  saveDraft();
}

input.oninput = saveDraft;
input.onkeydown = (event) => {
  if (!isSendKey(event)) return;
  event.preventDefault();
  send();
};
input.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  const isRichText = types.includes("text/html") && types.includes("text/plain"); // offices add a picture of it
  if (!files.length || isRichText) return;
  event.preventDefault();
  attach([...files]);
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
stopButton.onclick = () => conversation.running?.controller.abort();
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = (event) => {
  attach([...event.target.files]);
  event.target.value = "";
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
