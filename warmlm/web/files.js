// Turns the files that a user picks into attachments, and refuses by name each that the model could not be sent.

import { readWith } from "./attachments.js";
import { mayReadImages, whyModelRefuses } from "./models.js";
import { describeOverflow, findBadImage, measure, systemPromptFits } from "./prompt.js";

const MAX_FILES = 16;
const MAX_IMAGE_MEGABYTES = 20; // the server takes a request of 32 MB, and base64 adds a third
const MAX_TEXT_MEGABYTES = 1;
const HEAD_BYTES = 4096;
// A file is known by its first bytes, since its name may be wrong.
const IMAGE_SIGNATURES = {
  "image/png": /^\x89PNG/,
  "image/jpeg": /^\xff\xd8\xff/,
  "image/webp": /^RIFF.{4}WEBP/s,
  "image/gif": /^GIF8[79]a/,
};
const BYTE_ORDER_MARK = /^(\xff\xfe|\xfe\xff)/; // of UTF-16
const IMAGE_KINDS = "a PNG, JPEG, WebP or GIF image";

// Gives the attachments that were `accepted` beside those `attached` already, and the `problems` with the other files.
export async function readFiles(files, attached, model, settings) {
  const readable = [];
  const problems = [];
  for (const file of files) {
    try {
      const isOneTooMany = attached.length + readable.length >= MAX_FILES;
      if (isOneTooMany) throw new Error(`is past the ${MAX_FILES} files that a message may have`);
      const attachment = await readFile(file);
      if (attachment.image && !mayReadImages(model)) problems.push(whyModelRefuses(model, [attachment]));
      else readable.push(attachment);
    } catch (error) {
      const cause = error instanceof DOMException ? "can't be read; it may be a folder" : error.message;
      problems.push(`${file.name} ${cause}.`);
    }
  }
  const isAnyRefused = readable.length && (await askServer([...attached, ...readable], model, settings));
  if (!isAnyRefused) return { accepted: readable, problems };
  const accepted = [];
  for (const attachment of readable) {
    let problem = await askServer([attachment], model, settings);
    problem ||= await askServer([...attached, ...accepted, attachment], model, settings);
    if (problem) problems.push(problem);
    else accepted.push(attachment);
  }
  return { accepted, problems };
}

// Throws an Error whose message completes a sentence that begins with the file's name.
async function readFile(file) {
  const head = String.fromCharCode(...new Uint8Array(await file.slice(0, HEAD_BYTES).arrayBuffer()));
  const type = Object.keys(IMAGE_SIGNATURES).find((each) => IMAGE_SIGNATURES[each].test(head));
  if (type) return { name: file.name, image: await readImage(file, type) };
  if (head.startsWith("%PDF-")) throw new Error("is a PDF, which can't be read. Attach its text instead");
  if (file.type in IMAGE_SIGNATURES) throw new Error(`is not ${IMAGE_KINDS}, in spite of its name`);
  const notText = new Error(`is neither UTF-8 text nor ${IMAGE_KINDS}`);
  if (head.includes("\0") && !BYTE_ORDER_MARK.test(head)) throw notText;
  refuseIfLarger(file, MAX_TEXT_MEGABYTES);
  const text = await readWith("readAsText", file); // UTF-8, or what a byte order mark says
  if (/[\0\uFFFD]/.test(text)) throw notText;
  return { name: file.name, text: text.replaceAll("\r\n", "\n") };
}

// The bytes are copied, since the file may change or go.
async function readImage(file, type) {
  refuseIfLarger(file, MAX_IMAGE_MEGABYTES);
  return new Blob([await file.arrayBuffer()], { type });
}

function refuseIfLarger(file, megabytes) {
  if (file.size > megabytes * 2 ** 20) throw new Error(`is larger than ${megabytes} MB`);
}

// Gives what the server has against a message with these attachments, if anything. It blames the last for their size.
async function askServer(attachments, model, settings) {
  const sent = [{ role: "user", content: "", attachments }];
  try {
    const { overflow } = await measure(model, settings, sent);
    if (!overflow || !(await systemPromptFits(model, settings))) return null;
    const others = attachments.length > 1 ? ", with the other files," : "";
    return `${attachments.at(-1).name}${others} ${describeOverflow(overflow)}.`;
  } catch (error) {
    return findBadImage(error, settings, sent)?.complaint; // a server that is down is no fault of a file
  }
}
