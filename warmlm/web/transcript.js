// Draws the shown branch of a conversation, and follows a growing reply unless the reader has moved away from it.

import { byId, element, focusComposer, quietButton, setText } from "./dom.js";
import { MessageView } from "./message.js";
import { isRefused } from "./prompt.js";

const list = byId("messages");
const scroller = byId("scroller");
const views = new Map(); // by message id
let conversation = null;
let lastRunning = null;
let following = true;
let lastScrollTop = 0;

const sendAgain = quietButton("Send them again", () => conversation.setLeftOut(conversation.branch, 0));
const ownCut = element("li", { className: "divider" }, "The model is not sent the messages above. ", sendAgain);
const serverCut = element("li", { className: "divider" }, "The server cut the messages above, to fit the context.");

export function openTranscript(next) {
  conversation = next;
  views.clear();
  list.replaceChildren();
  following = true;
  lastScrollTop = 0;
}

export function drawTranscript() {
  const { branch, running } = conversation;
  if (running && running !== lastRunning) following = true;
  lastRunning = running;
  const focused = list.contains(document.activeElement) ? document.activeElement : null;
  const focusedPlace = [...list.querySelectorAll(".user, .assistant")].findIndex((item) => item.contains(focused));
  const leftOut = conversation.leftOutOf(branch);
  const lastAnswered = branch.findLast((message) => "notSent" in message);
  const cut = Math.max(leftOut, lastAnswered?.cutByServer ? lastAnswered.notSent : 0);
  const items = branch.map((message, index) => {
    if (!views.has(message.id)) views.set(message.id, new MessageView(conversation, message));
    const view = views.get(message.id);
    view.draw(message, { isLast: index === branch.length - 1, isLeftOut: index < cut || isRefused(branch, index) });
    return view.item;
  });
  if (cut) items.splice(cut, 0, cut === leftOut ? ownCut : serverCut);
  placeItems(items);
  if (focused && focused !== document.activeElement) passFocusOn(focused, views.get(branch[focusedPlace]?.id));
  const { system } = conversation.record.settings;
  byId("system-shown").hidden = !system;
  setText(byId("system-shown").lastChild, system ?? "");
}

// The control that had the focus has gone. `view` is the message that is now in its place.
function passFocusOn(control, view) {
  if (control.name && view) view.focusArrow(control.name);
  if (!list.contains(document.activeElement)) focusComposer();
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
