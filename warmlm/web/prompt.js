// Makes the request for a reply, and asks the server what fits the model's context.

import { contentWithAttachments } from "./attachments.js";
import { ServerError, post } from "./server.js";

const REPLY_SHARE = 8; // leaving turns out frees at least this fraction of the context, if it can

// A question that the server refused stays on the page, and is not sent with later ones.
export function isRefused(path, index) {
  const replyIndex = path[index].role === "user" ? index + 1 : index;
  return replyIndex < path.length - 1 && path[replyIndex].state === "refused";
}

// Gives the messages that are sent for the reply that ends `path`, without the first `leftOut`.
export function messagesToSend(path, leftOut) {
  const hasText = ({ role, content }) => role === "user" || content;
  return path.filter((message, index) => index >= leftOut && hasText(message) && !isRefused(path, index));
}

export async function requestFor(model, { system, ...sampling }, sent) {
  const messages = await Promise.all(sent.map(toApiMessage));
  if (system) messages.unshift({ role: "system", content: system });
  const request = { model, messages, ...sampling };
  if (sent.at(-1).role === "assistant") request.continue_final_message = true;
  return request;
}

async function toApiMessage({ role, content, reasoning, attachments }) {
  if (role === "user") return { role, content: await contentWithAttachments(content, attachments) };
  return { role, content, reasoning_content: reasoning || undefined };
}

export function isOverflow(error) {
  return error.code === "context_length_exceeded" || error.status === 413;
}

// Gives the tokens of `room` that the messages leave in the model's `context`, or the `overflow` if they don't fit.
export async function measure(model, settings, sent) {
  try {
    const response = await post("tokenize", await requestFor(model, settings, sent));
    const { count, max_model_len: context } = await response.json();
    return { room: context - count, context };
  } catch (error) {
    if (isOverflow(error)) return { room: 0, overflow: error };
    throw error;
  }
}

// Tells whether the system prompt leaves room for any message.
export async function systemPromptFits(model, settings) {
  const shortest = { role: "user", content: ".", attachments: [] };
  return !settings.system || (await measure(model, settings, [shortest])).room > 0;
}

// Completes "… is too long", or "… is too large".
export function describeOverflow({ status, message }) {
  if (status === 413) return "is too large for one request to the server";
  const maximum = /> (\d+) maximum/.exec(message)?.[1];
  return `is too long for the model's context${maximum ? ` of ${Number(maximum) + 1} tokens` : ""}`;
}

// If the server's error is about one image, gives the `message` that has it and the `complaint`, with the file's name.
export function findBadImage(error, settings, sent) {
  const match = error instanceof ServerError && /^messages\[(\d+)\]\.content\[(\d+)\]\S* (.*)/.exec(error.message);
  const message = match && sent[match[1] - (settings.system ? 1 : 0)];
  const file = message?.attachments?.filter(({ image }) => image)[match[2]];
  return file && { message, complaint: `${file.name} ${match[3]}.` };
}

// Gives the places, after the first that is sent, at which the path could begin.
export function possibleCuts(path, leftOut) {
  const questions = messagesToSend(path, leftOut).filter(({ role }) => role === "user");
  return questions.slice(1).map((question) => path.indexOf(question));
}

// Halves the turns until the rest fit. One large step keeps the prefix cache useful for many turns.
export async function findCut(model, settings, path, leftOut) {
  let cuts = possibleCuts(path, leftOut);
  while (cuts.length) {
    const [cut, ...later] = cuts.slice(Math.floor((cuts.length - 1) / 2));
    const { room, context } = await measure(model, settings, messagesToSend(path, cut));
    if (room > (later.length ? context / REPLY_SHARE : 0)) return cut;
    cuts = later;
  }
  return leftOut; // not even the last question fits, so nothing would be gained
}
