// Reads the images and text files that go with a message, shows them, and puts them in a request.
//
// An attachment is { name, image } with a Blob, or { name, text }.

import { element, quietButton } from "./dom.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MAX_IMAGE_MEGABYTES = 20; // the server takes a request of 32 MB, and base64 adds a third
const MAX_TEXT_MEGABYTES = 1;

// Throws an Error that says why the file can't be attached.
export async function readAttachment(file, mayBeImage) {
  const isImage = IMAGE_TYPES.includes(file.type);
  const limit = isImage ? MAX_IMAGE_MEGABYTES : MAX_TEXT_MEGABYTES;
  if (isImage && !mayBeImage) throw new Error(`${file.name} is an image, and this model reads only text.`);
  if (file.size > limit * 2 ** 20) throw new Error(`${file.name} is larger than ${limit} MB.`);
  // The bytes are copied, since the file may change or go.
  if (isImage) return { name: file.name, image: new Blob([await file.arrayBuffer()], { type: file.type }) };
  const text = await readWith("readAsText", file); // UTF-8, or what a byte order mark says
  if (/[\0\uFFFD]/.test(text)) {
    throw new Error(`${file.name} is neither UTF-8 text nor a PNG, JPEG, WebP or GIF image.`);
  }
  return { name: file.name, text: text.replaceAll("\r\n", "\n") };
}

function readWith(method, blob) {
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

// Each attachment gets a button that calls `onRemove`, if that is given.
export function showAttachments(list, attachments, onRemove) {
  const items = attachments.map((attachment) => {
    const item = element("li", { title: attachment.name });
    item.append(attachment.image ? thumbnail(attachment) : element("span", {}, attachment.name));
    if (onRemove) item.append(quietButton("×", () => onRemove(attachment), { ariaLabel: `Remove ${attachment.name}` }));
    return item;
  });
  list.replaceChildren(...items);
}

function thumbnail({ name, image }) {
  const src = URL.createObjectURL(image);
  const release = () => URL.revokeObjectURL(src);
  return element("img", { src, alt: name, onload: release, onerror: release });
}
