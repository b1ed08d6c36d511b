// Works out why a reply ended early, and words that for the reader.
//
// A reply's `state` is "streaming", "done", "stopped", "failed", or one of these:
//   "cut"       It reached a limit on its own length, and can be continued.
//   "overflow"  The context is full, and leaving out older turns would make room.
//   "full"      The question and the reply alone fill the context.
//   "refused"   The question can't be sent as it is.

import * as prompt from "./prompt.js";
import { ServerError } from "./server.js";
import { serverState } from "./status.js";

const UNREACHABLE = "The server can't be reached.";
const NEEDS_KEY = "The server needs its key.";
// These errors are shown only while the server is in that state. Afterwards a note takes their place.
const PASSING = {
  [UNREACHABLE]: { state: "down", note: "The connection was lost" },
  [NEEDS_KEY]: { state: "locked", note: "The key was missing" },
};
const NOTES = {
  streaming: "Interrupted",
  stopped: "Stopped",
  cut: "Cut off by the length limit",
  overflow: "The context was full",
  full: "The context was full",
};

// Gives the `state` and the `error` of a reply whose request failed.
export async function explainFailure(conversation, reply, error) {
  if (prompt.isOverflow(error)) return explainOverflow(conversation, reply, error).catch(plainFailure);
  const path = conversation.tree.pathTo(reply);
  const sent = prompt.messagesToSend(path, conversation.leftOutOf(path));
  const bad = prompt.findBadImage(error, conversation.record.settings, sent);
  if (!bad) return plainFailure(error);
  const state = bad.message === path.at(-2) && !reply.content ? "refused" : "failed";
  return { state, error: `${bad.complaint} Edit its message to remove it.` };
}

function plainFailure(error) {
  const isLost = error instanceof TypeError || error.message === "the server is stopping";
  if (isLost || error.status === 401) return { state: "failed", error: isLost ? UNREACHABLE : NEEDS_KEY };
  return { state: "failed", error: error instanceof ServerError ? error.message : String(error) };
}

async function explainOverflow(conversation, reply, error) {
  const { room, overflow } = await measureLastTurn(conversation, reply);
  if (room) return canLeaveOut(conversation, reply) ? { state: "overflow" } : plainFailure(error);
  if (reply.content) return { state: "full" };
  const tooLong = prompt.describeOverflow(overflow);
  if (await prompt.systemPromptFits(reply.model, conversation.record.settings)) {
    return { state: "refused", error: `This message ${tooLong}. Edit it to shorten it, or go on without it.` };
  }
  return { state: "failed", error: `The system prompt ${tooLong}. Shorten it in Settings.` };
}

// Gives the `state` of a reply that the server ended for its length.
export async function explainLength(conversation, reply, usage) {
  if (usage.completion_tokens >= conversation.record.settings.max_tokens) return { state: "cut" };
  const { room, context } = await measureLastTurn(conversation, reply);
  if (usage.total_tokens < context - 1) return { state: "cut" };
  return { state: room && canLeaveOut(conversation, reply) ? "overflow" : "full" };
}

function measureLastTurn(conversation, reply) {
  const path = conversation.tree.pathTo(reply);
  return prompt.measure(reply.model, conversation.record.settings, prompt.messagesToSend(path, path.length - 2));
}

export function canLeaveOut(conversation, reply) {
  const path = conversation.tree.pathTo(reply);
  return prompt.possibleCuts(path, conversation.leftOutOf(path)).length > 0;
}

// Gives the `error` to show under a reply, and a `note` for its footer. Only the last reply gets advice.
export function describeEnding(conversation, reply, isLast) {
  const { state, error = "" } = reply;
  if (Object.hasOwn(PASSING, error)) {
    return isLast && serverState === PASSING[error].state ? { error } : { note: PASSING[error].note };
  }
  if (state !== "overflow" && state !== "full") return { error, note: NOTES[state] };
  if (!isLast) return { note: NOTES[state] };
  if (state === "full") {
    return { error: "This reply filled the model's context, so it can't go on. Ask for a shorter one, or for a part." };
  }
  const advice = canLeaveOut(conversation, reply) ? " Leave out its older turns, or start a new chat." : "";
  return { error: `The conversation does not fit the model's context.${advice}` };
}

// Gives notes on what the model did not get.
export function describeOmissions({ notSent, cutByServer, unseenImages }) {
  const notes = [];
  if (notSent) notes.push(`The first ${notSent} messages were ${cutByServer ? "cut by the server" : "left out"}`);
  if (unseenImages) notes.push(`This model could not see ${unseenImages === 1 ? "the image" : "the images"} above`);
  return notes;
}
