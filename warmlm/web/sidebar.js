// The list of conversations, newest first, with its search. On a narrow screen it is a drawer.

import * as database from "./database.js";
import { byId, element, quietButton } from "./dom.js";
import { exportAll } from "./export.js";

const search = byId("search");
let latestDrawing = 0;
let currentId = null;
let actions = null;

// `handlers` has `export` and `delete`, which act on the open conversation.
export function startSidebar(handlers) {
  actions = handlers;
  search.oninput = () => drawSidebar();
  addEventListener("focus", () => drawSidebar()); // another tab may have changed the list
  byId("export-all").onclick = exportAll;
  byId("menu").onclick = () => setDrawerOpen(true);
  byId("shade").onclick = () => setDrawerOpen(false);
}

export function setDrawerOpen(open) {
  document.body.classList.toggle("drawer-open", open);
  byId("menu").ariaExpanded = String(open);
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
  list.replaceChildren(...records.map(listItem));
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
  const link = element("a", { href: `#${id}`, title, onclick: () => setDrawerOpen(false) }, title);
  if (id !== currentId) return element("li", {}, link);
  link.ariaCurrent = "page";
  const buttons = [
    quietButton("Export", actions.export, { ariaLabel: `Export ${title}` }),
    quietButton("Delete", actions.delete, { ariaLabel: `Delete ${title}` }),
  ];
  return element("li", {}, link, element("div", { className: "buttons" }, ...buttons));
}
