// The conversation: sending, stopping, regenerating and editing. It lasts as long as the tab.

import { complete } from "./server.js";
import { copyButton, element, format, quietButton } from "./text.js";

const [list, input, send, system, scroller] = ["messages", "input", "send", "system", "scroller"].map((id) =>
  document.getElementById(id),
);
const messages = JSON.parse(sessionStorage.messages ?? "[]"); // role, content, reasoning, figures, error
let running = null; // the AbortController of the reply under way

function save() {
  try {
    sessionStorage.messages = JSON.stringify(messages);
    sessionStorage.system = system.value;
  } catch {
    // It is too long for the browser's storage, and still works until a reload.
  }
}

function append(message) {
  const item = document.getElementById("message").content.firstElementChild.cloneNode(true);
  item.className = message.role;
  list.append(item);
  draw(item, message);
  return item;
}

function draw(item, { role, content, reasoning, figures, error }) {
  const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 80;
  item.querySelector(".reasoning").hidden = !reasoning;
  item.querySelector(".reasoning div").textContent = reasoning ?? "";
  item.querySelector(".text").replaceChildren(...(role === "user" ? [content] : format(content)));
  Object.assign(item.querySelector(".error"), { hidden: !error, textContent: error ?? "" });
  item.querySelector(".figures").textContent = figures ?? "";
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

function addActions(item, message) {
  const actions =
    message.role === "user"
      ? [quietButton("Edit", () => edit(item, message))]
      : [copyButton(message.content, item.querySelector(".text")), quietButton("Regenerate", () => regenerate(message))];
  item.querySelector("footer").append(...actions);
}

function keepFirst(count) {
  running?.abort();
  messages.length = count;
  while (list.children.length > count) list.lastChild.remove();
  save();
}

function regenerate(message) {
  keepFirst(messages.indexOf(message));
  reply();
}

function edit(item, message) {
  const field = element("textarea", { value: message.content, ariaLabel: "Edit the message" });
  const shown = [...item.children];
  const cancel = () => {
    item.replaceChildren(...shown);
    item.querySelector("footer button").focus();
  };
  const confirm = () => {
    if (!field.value.trim()) return;
    keepFirst(messages.indexOf(message));
    ask(field.value);
  };
  field.onkeydown = (event) => {
    if (event.key === "Escape") {
      event.stopPropagation();
      cancel();
    } else {
      onEnter(event, confirm);
    }
  };
  const buttons = [element("span", { className: "figures" }), quietButton("Cancel", cancel), quietButton("Save and send", confirm)];
  item.replaceChildren(field, element("footer", {}, ...buttons));
  field.focus();
}

// On a touch screen there is no Shift, so Enter is a new line.
function onEnter(event, action) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  action();
}

function ask(content) {
  const message = { role: "user", content };
  messages.push(message);
  addActions(append(message), message);
  save();
  reply();
}

async function reply() {
  const history = messages
    .filter((each) => each.content || each.reasoning)
    .map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning }));
  if (system.value.trim()) history.unshift({ role: "system", content: system.value });
  const message = { role: "assistant", content: "", reasoning: "" };
  const [item, control] = [append(message), new AbortController()];
  messages.push(message);
  setRunning(control);
  item.ariaBusy = "true";
  scroller.scrollTop = scroller.scrollHeight;
  input.focus();
  let frame = 0;
  let cutOff = false;
  try {
    for await (const chunk of complete(history, control.signal)) {
      const [choice] = chunk.choices;
      message.content += choice?.delta.content ?? "";
      message.reasoning += choice?.delta.reasoning_content ?? "";
      cutOff ||= choice?.finish_reason === "length";
      if (chunk.usage) message.figures = figuresOf(chunk, cutOff);
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        draw(item, message);
      });
    }
  } catch (error) {
    if (control.signal.aborted) message.figures = "Stopped";
    else message.error = error instanceof TypeError ? "The server can't be reached." : error.message;
  }
  cancelAnimationFrame(frame);
  item.ariaBusy = "false";
  addActions(item, message);
  draw(item, message);
  if (running === control) setRunning(null);
  document.getElementById("announcer").textContent = message.content;
  save();
}

function figuresOf({ usage, timings }, cutOff) {
  return [
    `${timings.decode_tps.toFixed(1)} tokens/s`,
    `first token in ${Math.round(timings.first_token_ms)} ms`,
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens from the cache`,
    ...(cutOff ? ["cut off by the length limit"] : []),
  ].join(" · ");
}

function setRunning(control) {
  running = control;
  send.textContent = control ? "Stop" : "Send";
}

function submit() {
  if (running || !input.value.trim()) return;
  ask(input.value);
  input.value = "";
}

document.getElementById("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else submit();
};
document.getElementById("new").onclick = () => {
  keepFirst(0);
  input.focus();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
input.onkeydown = (event) => onEnter(event, submit);
system.oninput = save;
system.value = sessionStorage.system ?? "";
document.getElementById("system-box").open = Boolean(system.value);
for (const message of messages) addActions(append(message), message);
