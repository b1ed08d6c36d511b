// Asks the server for replies, and streams them into a conversation.

import { contentWithAttachments } from "./attachments.js";
import { byId, pause } from "./dom.js";
import { selectedModel } from "./models.js";
import { ServerError, streamChat } from "./server.js";

const SAVE_INTERVAL = 250; // milliseconds between writes of a growing reply

// Adds the user's message after `parent`, which is an id or null, and a reply to it.
export function ask(conversation, parent, content, attachments) {
  const question = conversation.add(parent, { role: "user", content, attachments });
  answer(conversation, question.id);
}

// Adds a reply to a question. If the question has one already, this starts a branch.
export function answer(conversation, questionId) {
  generate(conversation, conversation.add(questionId, { role: "assistant", content: "", reasoning: "" }));
}

// Goes on with the reply that this tab was receiving when it was reloaded.
export function resumeAfterReload(conversation) {
  const last = conversation.branch.at(-1);
  const wasOurs = last?.state === "streaming" && sessionStorage.getItem(`receiving ${last.id}`);
  if (wasOurs && !conversation.running) generate(conversation, last);
}

// Streams into `message`, continuing the text that it has.
export async function generate(conversation, message) {
  conversation.running?.controller.abort();
  const running = { message, controller: new AbortController() };
  conversation.running = running;
  if (!message.content) message.reasoning = ""; // the API can't continue unfinished reasoning
  Object.assign(message, { state: "streaming", error: "", figures: "", model: selectedModel() });
  sessionStorage.setItem(`receiving ${message.id}`, "yes");
  conversation.saveMessage(message);
  conversation.changed();
  try {
    message.state = await receive(conversation, message, running.controller.signal);
  } catch (error) {
    if (error instanceof TypeError) await outlastReload();
    Object.assign(message, running.controller.signal.aborted ? { state: "stopped" } : describeFailure(error));
  }
  sessionStorage.removeItem(`receiving ${message.id}`);
  if (conversation.running === running) conversation.running = null;
  conversation.saveMessage(message);
  conversation.changed();
  byId("announcer").textContent = message.content;
}

// A browser may fail a page's requests as a reload begins. The page is gone before that is saved as a failure.
function outlastReload() {
  return pause(500);
}

// Returns the reply's final state.
async function receive(conversation, message, signal) {
  let state = "done";
  let savedAt = 0;
  for await (const chunk of streamChat(await requestFor(conversation, message), signal)) {
    const [choice] = chunk.choices;
    message.content += choice?.delta.content ?? "";
    message.reasoning += choice?.delta.reasoning_content ?? "";
    if (choice?.finish_reason === "length") state = "cut";
    if (chunk.usage) message.figures = describeFigures(chunk);
    conversation.changed();
    if (performance.now() - savedAt > SAVE_INTERVAL) {
      savedAt = performance.now();
      conversation.saveMessage(message);
    }
  }
  return state;
}

async function requestFor(conversation, reply) {
  const { system, ...sampling } = conversation.record.settings;
  const path = conversation.pathTo(reply).slice(conversation.leftOut);
  const said = path.filter((message) => message.role === "user" || message.content || message.reasoning);
  const messages = await Promise.all(said.map(toApiMessage));
  if (system) messages.unshift({ role: "system", content: system });
  const request = { model: reply.model, messages, ...sampling };
  if (reply.content) request.continue_final_message = true;
  return request;
}

async function toApiMessage({ role, content, reasoning, attachments }) {
  if (role === "user") return { role, content: await contentWithAttachments(content, attachments) };
  return { role, content, reasoning_content: reasoning || undefined };
}

function describeFailure(error) {
  if (error.code === "context_length_exceeded") return { state: "overflow", error: error.message };
  if (error instanceof ServerError) return { state: "failed", error: error.message };
  return { state: "failed", error: error instanceof TypeError ? "The server can't be reached." : String(error) };
}

function describeFigures({ usage, timings }) {
  return [
    `${timings.decode_tps.toFixed(1)} tokens/s`,
    `first token in ${Math.round(timings.first_token_ms)} ms`,
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens from the cache`,
  ].join(" · ");
}
