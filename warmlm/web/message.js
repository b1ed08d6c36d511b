// Draws one message, with its figures, its buttons and its editor.

import { showAttachments } from "./attachments.js";
import { byId, copyButton, element, isSendKey, quietButton, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { answer, ask, generate } from "./reply.js";

const STATE_NOTES = { streaming: "Interrupted", stopped: "Stopped", cut: "Cut off by the length limit" };

export class MessageView {
  item = byId("message").content.firstElementChild.cloneNode(true);
  #conversation;
  #message;
  #markdown;
  #actionsDrawnFor = "";
  #editor = null;
  #editedText = null; // kept when a send closes the editor

  constructor(conversation, message) {
    this.#conversation = conversation;
    this.#message = message;
    this.item.className = message.role;
    if (message.role === "user") {
      showAttachments(this.#part(".attachments"), message.attachments);
      this.#part(".text").append(message.content);
      this.#part(".text").hidden = !message.content;
    } else {
      this.#markdown = new MarkdownView(this.#part(".text"));
    }
  }

  #part(selector) {
    return this.item.querySelector(selector);
  }

  draw({ isLast, isLeftOut }) {
    const isRunning = this.#conversation.running?.message === this.#message;
    const versions = this.#conversation.versionsOf(this.#message);
    this.item.classList.toggle("left-out", isLeftOut);
    if (this.#message.role === "assistant") this.#drawReply(isRunning);
    // Buttons are rebuilt only when they change, or one would vanish between a press and its release.
    const situation = [isRunning, isLast, this.#message.state, versions.length, this.#conversation.leftOut].join();
    if (situation === this.#actionsDrawnFor) return;
    this.#actionsDrawnFor = situation;
    const actions = isRunning ? [] : this.#actions(isLast);
    this.#part(".actions").replaceChildren(...this.#versionSwitch(versions), ...actions);
  }

  #drawReply(isRunning) {
    const { content, reasoning, state, figures, model } = this.#message;
    this.item.ariaBusy = String(isRunning);
    this.#part(".reasoning").hidden = !reasoning;
    setText(this.#part(".reasoning summary"), isRunning && !content ? "Reasoning…" : "Reasoning");
    setText(this.#part(".reasoning div"), reasoning);
    this.#markdown.show(content);
    this.#part(".error").hidden = !this.#message.error;
    setText(this.#part(".error"), this.#explainError());
    setText(this.#part(".figures"), isRunning ? "" : [STATE_NOTES[state], figures].filter(Boolean).join(" · "));
    this.#part(".figures").title = model ?? "";
  }

  #explainError() {
    const { state, error } = this.#message;
    if (state !== "overflow") return error ?? "";
    const advice = this.#hasTurnsToLeaveOut() ? "Leave out its older turns, or start a new chat." : "Shorten the message.";
    return `The conversation does not fit the model's context (${error}). ${advice}`;
  }

  #hasTurnsToLeaveOut() {
    return this.#conversation.pathTo(this.#message).length - this.#conversation.leftOut > 2;
  }

  #actions(isLast) {
    const message = this.#message;
    const copy = message.content ? [copyButton(() => message.content, this.#part(".text"))] : [];
    if (message.role === "user") return [...copy, quietButton("Edit", () => this.#openEditor())];
    const regenerate = quietButton("Regenerate", () => answer(this.#conversation, message.parent));
    return [...(isLast ? this.#waysOn() : []), ...copy, regenerate];
  }

  // The buttons that finish a reply which did not end by itself.
  #waysOn() {
    const { state, content } = this.#message;
    const goOn = () => generate(this.#conversation, this.#message);
    const leaveOutAndGoOn = () => {
      this.#conversation.leaveOutOlderHalf();
      goOn();
    };
    const prominent = { className: "quiet way-on" };
    if (state === "done") return [];
    if (state === "overflow" && this.#hasTurnsToLeaveOut()) {
      return [quietButton("Leave out older turns", leaveOutAndGoOn, prominent)];
    }
    return [quietButton(content ? "Continue" : "Try again", goOn, prominent)];
  }

  #versionSwitch(versions) {
    if (versions.length < 2) return [];
    const index = versions.indexOf(this.#message);
    const arrow = (label, ariaLabel, target) =>
      quietButton(label, () => this.#conversation.show(target), { ariaLabel, disabled: !target });
    return [
      arrow("‹", "Previous version", versions[index - 1]),
      element("span", { className: "version" }, `${index + 1} / ${versions.length}`),
      arrow("›", "Next version", versions[index + 1]),
    ];
  }

  #openEditor() {
    const { parent, content, attachments } = this.#message;
    const field = element("textarea", { value: this.#editedText ?? content, ariaLabel: "Edit the message" });
    const cancel = () => {
      this.closeEditor();
      this.#editedText = null;
      this.#part(".actions").lastChild.focus();
    };
    const confirm = () => {
      if (!field.value.trim() && !attachments.length) return;
      cancel();
      ask(this.#conversation, parent, field.value, attachments);
      byId("input").focus();
    };
    field.onkeydown = (event) => {
      const action = event.key === "Escape" ? cancel : isSendKey(event) && confirm;
      if (!action) return;
      event.preventDefault();
      action();
    };
    const buttons = element("div", { className: "buttons" }, quietButton("Cancel", cancel), quietButton("Save and send", confirm));
    this.#editor = element("div", { className: "editor" }, field, buttons);
    this.item.append(this.#editor);
    field.focus();
  }

  // Shows the message as it is sent again. What was typed comes back when the editor is next opened.
  closeEditor() {
    if (!this.#editor) return;
    this.#editedText = this.#editor.firstChild.value;
    this.#editor.remove();
    this.#editor = null;
  }
}
