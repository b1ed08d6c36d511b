// The list of conversations, newest first, with its search. On a narrow screen it is a drawer.

import * as database from "./database.js";
import { byId, element, quietButton } from "./dom.js";
import { exportAll } from "./export.js";

const search = byId("search");
const narrowScreen = matchMedia("(max-width: 48rem)"); // as in style.css
let latestDrawing = 0;
let currentId = null;
let actions = null;

// `handlers` has `open`, for when a conversation is chosen, and `export` and `delete`, which act on the open one.
export function startSidebar(handlers) {
  actions = handlers;
  search.oninput = () => drawSidebar();
  narrowScreen.onchange = () => {
    if (!narrowScreen.matches) setDrawerOpen(false);
  };
  byId("export-all").onclick = exportAll;
  byId("menu").onclick = () => setDrawerOpen(true);
  byId("shade").onclick = () => setDrawerOpen(false);
}

export function isDrawerOpen() {
  return document.body.classList.contains("drawer-open");
}

// While the drawer is open, what lies behind it can't be reached.
export function setDrawerOpen(open) {
  if (open === isDrawerOpen()) return;
  document.body.classList.toggle("drawer-open", open);
  for (const part of document.querySelectorAll("header, aside, main")) part.inert = open;
  byId("menu").ariaExpanded = String(open);
  byId(open ? "new" : "menu").focus();
}

export function clearSearch() {
  search.value = "";
  drawSidebar();
}

export async function drawSidebar(shownId = currentId) {
  currentId = shownId;
  const drawing = ++latestDrawing;
  const query = search.value.trim().toLowerCase();
  const records = await (query ? conversationsWith(query) : database.loadAll("conversations"));
  if (drawing !== latestDrawing) return;
  records.sort((a, b) => b.updated - a.updated);
  byId("no-conversations").hidden = records.length > 0;
  byId("no-conversations").textContent = query ? "No conversation has that text." : "Conversations are kept in this browser.";
  // The click that focuses the window must find its link still there.
  const list = byId("conversations");
  const contents = JSON.stringify([currentId, records.map(({ id, title }) => [id, title])]);
  if (list.dataset.contents === contents) return;
  list.dataset.contents = contents;
  const focused = list.contains(document.activeElement) && document.activeElement.closest("li").firstChild.hash;
  list.replaceChildren(...records.map(listItem));
  if (focused) ([...list.querySelectorAll("a")].find(({ hash }) => hash === focused) ?? search).focus();
}

// Looks in every branch, and in attached text files.
async function conversationsWith(query) {
  const found = new Set();
  for (const { conversation, content, attachments = [] } of await database.loadAll("messages")) {
    const texts = [content, ...attachments.flatMap(({ name, text = "" }) => [name, text])];
    if (texts.some((text) => text.toLowerCase().includes(query))) found.add(conversation);
  }
  return (await database.loadAll("conversations")).filter(({ id }) => found.has(id));
}

function listItem({ id, title }) {
  const onclick = () => {
    setDrawerOpen(false);
    actions.open();
  };
  const link = element("a", { href: `#${id}`, title, dir: "auto", onclick }, title);
  if (id !== currentId) return element("li", {}, link);
  link.ariaCurrent = "page";
  const buttons = [
    quietButton("Export", actions.export, { ariaLabel: `Export ${title}` }),
    quietButton("Delete", actions.delete, { ariaLabel: `Delete ${title}` }),
  ];
  return element("li", {}, link, element("div", { className: "buttons" }, ...buttons));
}
