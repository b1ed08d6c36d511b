// Sends requests to the server, with the key that it may ask for.

import { byId } from "./dom.js";

let openQuestion = null;

export class ServerError extends Error {
  constructor({ message, code }, status) {
    super(message);
    this.code = code;
    this.status = status;
  }
}

// Resolves to whether the user gave a key. Requests that are refused together share one question.
function askForKey(wasWrong) {
  const dialog = byId("key-dialog");
  openQuestion ??= new Promise((resolve) => {
    byId("key-error").textContent = wasWrong ? "That key was refused." : "";
    byId("key").value = "";
    dialog.returnValue = "";
    dialog.onclose = () => {
      if (dialog.returnValue) sessionStorage.apiKey = byId("key").value.trim();
      openQuestion = null;
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  });
  return openQuestion;
}

// Takes fetch's options and two more. `mayAsk` allows the question for the key; `timeout` is in milliseconds.
export async function request(path, { mayAsk = false, timeout, ...options } = {}) {
  while (true) {
    const key = sessionStorage.apiKey;
    const headers = { Accept: "application/json" };
    if (key) headers.Authorization = `Bearer ${key}`;
    const signal = timeout ? AbortSignal.timeout(timeout) : options.signal;
    const response = await fetch(path, { ...options, headers, signal });
    if (response.status !== 401) return response;
    const hasNewKey = key !== sessionStorage.apiKey || (mayAsk && (await askForKey(Boolean(key))));
    if (!hasNewKey) return response;
  }
}

// Posts JSON, and gives the response. Throws a ServerError with the server's own words.
export async function post(path, fields, signal) {
  const response = await request(path, { method: "POST", body: JSON.stringify(fields), signal, mayAsk: true });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new ServerError(reply.error ?? { message: `The server answered ${response.status}.` }, response.status);
}

// Yields each chunk of a streamed chat completion. Like fetch, it throws a TypeError if the connection is lost.
export async function* streamChat(fields, signal) {
  const streamed = { ...fields, stream: true, stream_options: { include_usage: true } };
  const response = await post("v1/chat/completions", streamed, signal);
  for await (const data of readEvents(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ServerError(chunk.error);
    yield chunk;
  }
  throw new TypeError("The connection closed before the reply ended.");
}

// Yields the data of each server-sent event. Ours are one line each, and a heartbeat may be a comment.
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: ")) yield line.slice("data: ".length);
    }
  }
}
