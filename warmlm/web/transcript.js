// Draws the shown branch of a conversation, and follows a growing reply unless the reader has moved away from it.

import { byId, element, quietButton, setText } from "./dom.js";
import { MessageView } from "./message.js";

const list = byId("messages");
const scroller = byId("scroller");
const views = new Map(); // by message id
let conversation = null;
let lastRunning = null;
let following = true;
let lastScrollTop = 0;

const divider = element(
  "li",
  { className: "divider" },
  "The model is not sent the messages above. ",
  quietButton("Send them again", () => conversation.update({ leftOut: 0 })),
);

export function openTranscript(next) {
  conversation = next;
  views.clear();
  list.replaceChildren();
  following = true;
  lastScrollTop = 0;
}

export function drawTranscript() {
  const { branch, leftOut, running } = conversation;
  if (running && running !== lastRunning) onReplyStarted();
  lastRunning = running;
  const items = branch.map((message, index) => {
    if (!views.has(message.id)) views.set(message.id, new MessageView(conversation, message));
    const view = views.get(message.id);
    view.draw({ isLast: index === branch.length - 1, isLeftOut: index < leftOut });
    return view.item;
  });
  if (leftOut) items.splice(leftOut, 0, divider);
  placeItems(items);
  const { system } = conversation.record.settings;
  byId("system-shown").hidden = !system;
  setText(byId("system-shown"), system ? `System prompt: ${system}` : "");
}

function onReplyStarted() {
  for (const view of views.values()) view.closeEditor(); // what is shown must be what was sent
  following = true;
}

// An item that is already in place is not touched, since moving it would drop a selection in it.
function placeItems(items) {
  const wanted = new Set(items);
  for (const child of [...list.children]) {
    if (!wanted.has(child)) child.remove();
  }
  items.forEach((item, index) => {
    if (list.children[index] !== item) list.insertBefore(item, list.children[index] ?? null);
  });
}

function isSelecting() {
  const selection = getSelection();
  return !selection.isCollapsed && list.contains(selection.anchorNode);
}

function noteScroll() {
  const atBottom = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2;
  if (atBottom) following = true;
  else if (scroller.scrollTop < lastScrollTop) following = false;
  lastScrollTop = scroller.scrollTop;
}

function follow() {
  if (!following || isSelecting()) return;
  scroller.scrollTop = scroller.scrollHeight;
  lastScrollTop = scroller.scrollTop;
}

scroller.onscroll = noteScroll;
// Opening folded reasoning makes the list grow, and the reader wants its start.
list.addEventListener("toggle", (event) => (following &&= !event.target.open), { capture: true });
const resizes = new ResizeObserver(follow);
resizes.observe(list);
resizes.observe(scroller);
