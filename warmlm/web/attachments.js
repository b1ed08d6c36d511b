// Shows the images and text files that go with a message, and puts them in a request.
//
// An attachment is { name, image } with a Blob, or { name, text }.

import { element, quietButton } from "./dom.js";

export function readWith(method, blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader[method](blob);
  });
}

export function dataUrl(blob) {
  return readWith("readAsDataURL", blob);
}

// Gives a text file's name and its text, in a fence longer than any run of backticks in it.
export function quoteFile({ name, text }) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

// Gives a user message's `content` for the API. Files go first, so that an edited question finds them in the cache.
export async function contentWithAttachments(typed, attachments) {
  const files = attachments.filter((each) => !each.image).map(quoteFile);
  const text = [...files, typed].filter(Boolean).join("\n\n");
  const urls = await Promise.all(attachments.filter((each) => each.image).map((each) => dataUrl(each.image)));
  if (!urls.length) return text;
  return [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
}

// With `onRemove`, each attachment gets a button that calls it with the other attachments.
export function showAttachments(list, attachments, onRemove) {
  const items = attachments.map((attachment) => {
    const item = element("li", { title: attachment.name });
    const remove = () => onRemove(attachments.filter((each) => each !== attachment));
    item.append(attachment.image ? thumbnail(attachment) : element("span", { dir: "auto" }, attachment.name));
    if (onRemove) item.append(quietButton("×", remove, { ariaLabel: `Remove ${attachment.name}` }));
    return item;
  });
  list.replaceChildren(...items);
}

function thumbnail({ name, image }) {
  const src = URL.createObjectURL(image);
  const release = () => URL.revokeObjectURL(src);
  return element("img", { src, alt: name, onload: release, onerror: release });
}
