// The box in which a message is written, with its pasted or dropped files.

import { showAttachments } from "./attachments.js";
import { byId, isSendKey, setFieldText } from "./dom.js";
import { readFiles } from "./files.js";
import { modelOf, whyModelRefuses } from "./models.js";
import { clearNotice, showNotice } from "./notices.js";
import { ask } from "./reply.js";

const DOUBLE_CLICK = 500; // milliseconds

const input = byId("input");
const sendButton = byId("send");
const stopButton = byId("stop");
let conversation = null;
let attaching = Promise.resolve(true); // to whether all the files that are being read were attached
let filesBeingRead = 0;
let swapTimer = 0;

export function openComposer(next) {
  const typedEarly = conversation ? "" : input.value; // before the first conversation has opened
  conversation = next;
  if (typedEarly && typedEarly !== next.draft.text) next.draft.update({ text: next.draft.text + typedEarly });
  clearNotice("composer");
  drawDraft();
}

function drawDraft() {
  setFieldText(input, conversation.draft.text);
  showAttachments(byId("attached"), conversation.draft.attachments, (attachments) => {
    conversation.draft.update({ attachments });
    clearNotice("composer");
    drawDraft();
    input.focus();
  });
}

export function drawComposer() {
  const { isBusy } = conversation;
  if (isBusy === sendButton.hidden) return;
  const hadFocus = [sendButton, stopButton].includes(document.activeElement);
  sendButton.hidden = isBusy;
  stopButton.hidden = !isBusy;
  if (hadFocus) input.focus();
  // Each button takes the other's place, so a click that comes at once was meant for the other.
  sendButton.ariaDisabled = stopButton.ariaDisabled = "true";
  clearTimeout(swapTimer);
  swapTimer = setTimeout(() => (sendButton.ariaDisabled = stopButton.ariaDisabled = "false"), DOUBLE_CLICK);
}

function isMeant(click) {
  return click.currentTarget.ariaDisabled !== "true" && click.detail < 2;
}

async function send() {
  const target = conversation;
  if (!target || (filesBeingRead && !(await attaching)) || target !== conversation) return;
  const { draft } = target;
  if (target.isBusy || !(draft.text.trim() || draft.attachments.length)) return;
  const refusal = whyModelRefuses(modelOf(target), draft.attachments);
  if (refusal) return showNotice("composer", refusal);
  ask(target, target.branch.at(-1)?.id ?? null, draft.text, draft.attachments);
  draft.update({ text: "", attachments: [] });
  clearNotice("composer");
  drawDraft();
}

// The files go to the conversation that is open now, even if another is by the time that they have been read.
function attach(files) {
  const target = conversation;
  if (!target) return;
  countFilesBeingRead(files.length);
  attaching = attaching.then(async () => {
    const { draft, record } = target;
    const { accepted, problems } = await readFiles(files, draft.attachments, modelOf(target), record.settings);
    await draft.update({ attachments: [...draft.attachments, ...accepted] });
    countFilesBeingRead(-files.length);
    if (problems.length) showNotice("composer", problems.join(" "));
    else clearNotice("composer");
    drawDraft();
    return !problems.length;
  });
}

function countFilesBeingRead(more) {
  filesBeingRead += more;
  byId("reading").hidden = !filesBeingRead;
}

input.oninput = () => {
  setFieldText(input, input.value);
  conversation?.draft.update({ text: input.value });
};
input.onkeydown = (event) => {
  if (!isSendKey(event)) return;
  event.preventDefault();
  if (!event.repeat) send(); // the key may be held from a press on Stop
};
input.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  const isRichText = types.includes("text/html") && types.includes("text/plain"); // offices add a picture of it
  if (!files.length || isRichText) return;
  event.preventDefault();
  attach([...files]);
};
sendButton.onclick = (event) => isMeant(event) && send();
stopButton.onclick = (event) => isMeant(event) && conversation.stop();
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
