// Shows Markdown that may still be growing. The server parses it into a tree, and only what changed is redrawn.

import { copyButton, element, pause, setText, updateTextNode } from "./dom.js";
import { request } from "./server.js";
import { nextContact } from "./status.js";

const LEAST_PAUSE = 50; // milliseconds between two renderings
const MOST_PAUSE = 1000;
const TIMEOUT = 5000;
const MATHML = "http://www.w3.org/1998/Math/MathML"; // its tags, and no others that the server sends, begin with "m"

export class MarkdownView {
  #container;
  #wanted = "";
  #rendered = "";
  #busy = false;

  constructor(container) {
    this.#container = container;
  }

  show(text) {
    this.#wanted = text;
    if (this.#container.classList.contains("plain")) setText(this.#container, text);
    if (!this.#busy) this.#catchUp();
    this.#markIfBehind();
  }

  #markIfBehind() {
    const isBehind = this.#rendered !== this.#wanted && !this.#container.classList.contains("plain");
    this.#container.ariaBusy = String(isBehind);
  }

  async #catchUp() {
    this.#busy = true;
    while (this.#rendered !== this.#wanted) {
      const text = this.#wanted;
      const began = performance.now();
      const response = await request("markdown", { method: "POST", body: text, timeout: TIMEOUT }).catch(() => null);
      const nodes = response?.ok ? await response.json().catch(() => null) : null;
      if (nodes) {
        this.#container.classList.remove("plain");
        updateChildren(this.#container, nodes);
        this.#rendered = text;
        this.#markIfBehind();
        // Rendering takes the server's time from the model, so a long reply is rendered less often.
        await pause(Math.min(MOST_PAUSE, LEAST_PAUSE + 8 * (performance.now() - began)));
      } else {
        this.#container.classList.add("plain");
        setText(this.#container, this.#wanted);
        this.#rendered = null;
        this.#markIfBehind();
        if (response?.status === 413) return; // it is too long to render, and stays plain
        await nextContact();
      }
    }
    this.#busy = false;
  }
}

// Keeps every DOM node that still fits, so that a selection, a scrolled code block and the focus all hold.
function updateChildren(parent, nodes) {
  nodes.forEach((node, index) => {
    let child = parent.childNodes[index];
    if (!child || kindOfChild(child) !== (node.tag ?? "text")) {
      const fresh = create(node);
      if (child) child.replaceWith(fresh);
      else parent.append(fresh);
      child = fresh;
    }
    update(child, node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function kindOfChild(child) {
  if (child instanceof Text) return "text";
  return child.classList.contains("code") ? "pre" : child.localName;
}

function create(node) {
  if (typeof node === "string") return new Text();
  if (node.tag.startsWith("m")) return document.createElementNS(MATHML, node.tag);
  if (node.tag !== "pre") return element(node.tag);
  const code = element("code");
  const bar = element("div", {}, element("span"), copyButton(() => code.textContent, code));
  return element("div", { className: "code" }, bar, element("pre", {}, code));
}

function update(child, node) {
  if (typeof node === "string") {
    updateTextNode(child, node);
  } else if (node.tag === "pre") {
    setText(child.querySelector("span"), node.attributes["data-language"]);
    updateChildren(child.querySelector("code"), node.children);
  } else {
    for (const name of child.getAttributeNames()) {
      if (!(name in node.attributes)) child.removeAttribute(name);
    }
    for (const [name, value] of Object.entries(node.attributes)) {
      if (name === "style") child.style.cssText = value; // the security policy forbids only the attribute
      else if (child.getAttribute(name) !== value) child.setAttribute(name, value);
    }
    updateChildren(child, node.children);
  }
}
