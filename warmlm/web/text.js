// Turns a reply into nodes: code blocks, code, bold text and headings. All of it stays text, links and images too.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function quietButton(label, onclick) {
  return element("button", { type: "button", className: "quiet", onclick }, label);
}

// A page that is served without TLS, off this machine, has no clipboard; selecting is the next best.
export function copyButton(text, node) {
  const button = quietButton("Copy", async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = "Copy"), 1500);
    } catch {
      getSelection().selectAllChildren(node);
    }
  });
  return button;
}

export function format(text) {
  const nodes = [];
  let lines = [];
  let fence = null;
  const flush = () => {
    const joined = lines.join("\n");
    if (fence) nodes.push(codeBlock(fence.language, joined));
    else if (joined.trim()) nodes.push(element("p", {}, ...inline(joined.replace(/^\n+/, "").trimEnd())));
    lines = [];
  };
  for (const line of text.split("\n")) {
    const [, indent, ticks, info] = line.match(/^( *)(`{3,})([^`]*)$/) ?? [];
    if (ticks && (!fence || (ticks.length >= fence.ticks.length && !info.trim()))) {
      flush();
      fence = fence ? null : { ticks, language: info.trim().slice(0, 30), indent };
    } else {
      lines.push(fence && line.startsWith(fence.indent) ? line.slice(fence.indent.length) : line);
    }
  }
  flush();
  return nodes;
}

function codeBlock(language, text) {
  const pre = element("pre", { tabIndex: 0 }, element("code", {}, text));
  return element("div", { className: "code" }, element("div", {}, element("span", {}, language), copyButton(text, pre)), pre);
}

function inline(text) {
  return text.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*|^#{1,6} .+$)/m).map((piece, index) => {
    if (index % 2 === 0) return piece;
    if (piece.startsWith("`")) return element("code", {}, piece.slice(1, -1));
    return element("strong", {}, piece.startsWith("#") ? piece.replace(/^#+ /, "") : piece.slice(2, -2));
  });
}
