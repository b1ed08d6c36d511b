// Makes the elements and controls that several parts of the page use.

export function byId(id) {
  return document.getElementById(id);
}

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function quietButton(label, onclick, properties = {}) {
  return element("button", { type: "button", className: "quiet", onclick, ...properties }, label);
}

// A page that is served without TLS, off this machine, has no clipboard. It selects `node` instead.
export function copyButton(getText, node) {
  const button = quietButton("Copy", async () => {
    try {
      await navigator.clipboard.writeText(getText());
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = "Copy"), 1500);
    } catch {
      getSelection().selectAllChildren(node);
    }
  });
  return button;
}

// Rewrites only what differs, since replacing a text node would drop the reader's selection in it.
export function updateTextNode(node, text) {
  const old = node.data;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  if (old !== text) node.replaceData(same, old.length - same, text.slice(same));
}

export function setText(parent, text) {
  if (parent.childNodes.length === 1 && parent.firstChild instanceof Text) updateTextNode(parent.firstChild, text);
  else parent.replaceChildren(text);
}

// Sets a text area's text, and that of the unseen copy which gives it its height. Safari got field-sizing only in 26.2.
export function setFieldText(field, text) {
  if (field.value !== text) field.value = text;
  field.nextElementSibling.textContent = `${text} `; // the space keeps an empty last line
}

function hasTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

// On a touch screen that would raise the keyboard over the conversation, so there the conversation gets the focus.
export function focusComposer() {
  byId(hasTouchScreen() ? "scroller" : "input").focus();
}

// Safari clears `isComposing` before the key that ends an input method's composition, and gives that key this code.
function isComposing(event) {
  return event.isComposing || event.keyCode === 229;
}

// A touch screen has no Shift key, so there Enter starts a new line.
export function isSendKey(event) {
  return event.key === "Enter" && !event.shiftKey && !isComposing(event) && !hasTouchScreen();
}

export function isEscapeKey(event) {
  return event.key === "Escape" && !event.repeat && !isComposing(event);
}

export function pause(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
