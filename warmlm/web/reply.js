// Asks the server for replies, and streams them into a conversation.
//
// A reply has `reasoning`, its `model`, the `tab` that received it, `figures`, and a `state` and an `error` that
// endings.js describes. What its model did not get is in `notSent`, a count of the branch's first messages, with
// `cutByServer` if the server dropped them, and in `unseenImages`.

import { byId, pause } from "./dom.js";
import { explainFailure, explainLength } from "./endings.js";
import { mayReadImages, modelOf, whyModelRefuses } from "./models.js";
import { findCut, messagesToSend, requestFor } from "./prompt.js";
import { ServerError, streamChat } from "./server.js";
import { held, tabId } from "./tabs.js";

const SAVE_INTERVAL = 250; // milliseconds between writes of a growing reply

// Adds the user's message after `parent`, which is an id or null, and a reply to it.
export function ask(conversation, parent, content, attachments) {
  conversation.update({ model: modelOf(conversation) }); // from now on, the chat keeps it
  const question = conversation.add(parent, { role: "user", content, attachments });
  answer(conversation, question.id);
}

// Adds a reply to a question. If the question has one already, this starts a branch.
export function answer(conversation, questionId) {
  conversation.draft.closeEdits(); // what is shown must be what was sent
  generate(conversation, addReply(conversation, questionId));
}

function addReply(conversation, questionId) {
  const fields = { role: "assistant", content: "", reasoning: "", state: "streaming", tab: tabId };
  return conversation.add(questionId, fields);
}

// Finishes a reply that did not end by itself. With the option `makesRoom`, older turns are left out first.
export function goOn(conversation, reply, options) {
  if (reply.content || !reply.reasoning) return generate(conversation, reply, options);
  // The API can't continue unfinished reasoning, so that is kept as one version, and another begins.
  if (reply.state === "streaming") conversation.saveMessage(Object.assign(reply, { state: "stopped" }));
  return generate(conversation, addReply(conversation, reply.parent), options);
}

// Goes on with the reply that this tab was receiving when it was reloaded.
export function resumeAfterReload(conversation) {
  const last = conversation.branch.at(-1);
  if (last?.state === "streaming" && last.tab === tabId && !conversation.running) goOn(conversation, last);
}

// Streams into `reply`. A reply that has begun is continued by the model that began it.
async function generate(conversation, reply, { makesRoom = false } = {}) {
  conversation.stop();
  const running = { message: reply, controller: new AbortController() };
  const { signal } = running.controller;
  const model = (reply.content && reply.model) || modelOf(conversation);
  conversation.running = running;
  held.add(reply.id);
  Object.assign(reply, { state: "streaming", error: "", figures: "", model, tab: tabId });
  conversation.changed();
  try {
    if (!(await conversation.saveMessage(reply))) running.controller.abort();
    if (makesRoom) await leaveOutOlderTurns(conversation, reply);
    Object.assign(reply, await receive(conversation, reply, signal));
  } catch (error) {
    if (error instanceof TypeError) await outlastReload();
    Object.assign(reply, signal.aborted ? { state: "stopped" } : await explainFailure(conversation, reply, error));
  }
  if (conversation.running === running) conversation.running = null;
  conversation.changed();
  byId("announcer").textContent = reply.content;
  await conversation.saveMessage(reply);
  if (conversation.running?.message !== reply) held.delete(reply.id);
}

// A browser may fail a page's requests as a reload begins. The page is gone before that is saved as a failure.
function outlastReload() {
  return pause(500);
}

async function leaveOutOlderTurns(conversation, reply) {
  const path = conversation.tree.pathTo(reply);
  const cut = await findCut(reply.model, conversation.record.settings, path, conversation.leftOutOf(path));
  conversation.setLeftOut(path, cut);
}

// Returns the reply's final `state`, with any `error`.
async function receive(conversation, reply, signal) {
  const path = conversation.tree.pathTo(reply);
  const leftOut = conversation.leftOutOf(path);
  const sent = messagesToSend(path, leftOut);
  const refusal = whyModelRefuses(reply.model, path.at(-2)?.attachments ?? []);
  if (refusal) throw new ServerError({ message: refusal });
  const images = sent.flatMap(({ attachments = [] }) => attachments).filter(({ image }) => image);
  const unseenImages = mayReadImages(reply.model) ? 0 : images.length;
  let usage = null;
  let reachedLimit = false;
  const saveSoon = throttled(() => reply.state === "streaming" && conversation.saveMessage(reply));
  for await (const chunk of streamChat(await requestFor(reply.model, conversation.record.settings, sent), signal)) {
    const [choice] = chunk.choices;
    const { model, truncated } = chunk;
    if (choice?.delta.role) Object.assign(reply, { model, notSent: leftOut, cutByServer: false, unseenImages });
    if (truncated) Object.assign(reply, { notSent: path.indexOf(sent[truncated.messages]), cutByServer: true });
    if (chunk.usage) reply.figures = describeFigures(chunk);
    reply.content += choice?.delta.content ?? "";
    reply.reasoning += choice?.delta.reasoning_content ?? "";
    reachedLimit ||= choice?.finish_reason === "length";
    usage = chunk.usage ?? usage;
    conversation.changed();
    saveSoon();
  }
  return reachedLimit ? explainLength(conversation, reply, usage) : { state: "done" };
}

// Gives a function that calls `act` now or within SAVE_INTERVAL. A hidden tab's timers are too slow to do it alone.
function throttled(act) {
  let actedAt = 0;
  let timer = 0;
  return () => {
    clearTimeout(timer);
    if (Date.now() - actedAt < SAVE_INTERVAL) {
      timer = setTimeout(act, SAVE_INTERVAL);
    } else {
      actedAt = Date.now();
      act();
    }
  };
}

function describeFigures({ usage, timings }) {
  return [
    `${timings.decode_tps.toFixed(1)} tokens/s`,
    `first token in ${Math.round(timings.first_token_ms)} ms`,
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens from the cache`,
  ].join(" · ");
}
