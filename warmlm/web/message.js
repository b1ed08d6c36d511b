// Draws one message, with its figures and its buttons.

import { showAttachments } from "./attachments.js";
import { byId, copyButton, element, quietButton, setText } from "./dom.js";
import { beginEdit, makeEditor } from "./editor.js";
import { canLeaveOut, describeEnding, describeOmissions } from "./endings.js";
import { MarkdownView } from "./markdown.js";
import { answer, goOn } from "./reply.js";

const LEAVE_OUT = "Leave out older turns";

export class MessageView {
  item = byId("message").content.firstElementChild.cloneNode(true);
  #conversation;
  #message;
  #markdown;
  #actionsDrawnFor = "";
  #editor = null;

  constructor(conversation, message) {
    this.#conversation = conversation;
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

  // `message` is given each time, since another tab's version of it may have taken its place.
  draw(message, { isLast, isLeftOut }) {
    this.#message = message;
    const isGrowing = this.#conversation.isGrowing(message);
    const versions = this.#conversation.tree.versionsOf(message);
    this.item.classList.toggle("left-out", isLeftOut);
    if (message.role === "assistant") this.#drawReply(isGrowing, isLast);
    else this.#drawEditor();
    // Buttons are rebuilt only when they change, or one would vanish between a press and its release.
    const wayOn = isLast && !isGrowing ? this.#wayOn() : null;
    const situation = [isGrowing, wayOn, Boolean(message.content), versions.length].join();
    if (situation === this.#actionsDrawnFor) return;
    this.#actionsDrawnFor = situation;
    const actions = isGrowing ? [] : this.#actions(wayOn);
    this.#part(".actions").replaceChildren(...this.#versionSwitch(versions), ...actions);
  }

  #drawReply(isGrowing, isLast) {
    const { content, reasoning, figures, model = "" } = this.#message;
    const { error = "", note } = isGrowing ? {} : describeEnding(this.#conversation, this.#message, isLast);
    this.item.ariaBusy = String(isGrowing);
    this.#part(".reasoning").hidden = !reasoning;
    setText(this.#part(".reasoning summary"), isGrowing && !content ? "Reasoning…" : "Reasoning");
    setText(this.#part(".reasoning div"), reasoning);
    this.#markdown.show(content);
    this.#part(".error").hidden = !error;
    setText(this.#part(".error"), error);
    setText(this.#part(".model"), model);
    setText(this.#part(".figures"), [note, ...describeOmissions(this.#message), figures].filter(Boolean).join(" · "));
  }

  #drawEditor() {
    const isOpen = Boolean(this.#conversation.draft.edits[this.#message.id]?.isOpen);
    if (isOpen === Boolean(this.#editor)) return;
    const onClose = () => {
      this.#drawEditor();
      this.#part(".actions").lastChild.focus();
    };
    this.#editor?.remove();
    this.#editor = isOpen ? this.item.appendChild(makeEditor(this.#conversation, this.#message, onClose)) : null;
  }

  #edit() {
    beginEdit(this.#conversation, this.#message);
    this.#drawEditor();
    this.#part("textarea").focus();
  }

  // Gives the label of the button that finishes a reply which did not end by itself, if any can.
  #wayOn() {
    const { role, state, content } = this.#message;
    if (role === "user" || ["done", "full", "refused"].includes(state)) return null;
    if (state === "overflow" && canLeaveOut(this.#conversation, this.#message)) return LEAVE_OUT;
    return content ? "Continue" : "Try again";
  }

  #actions(wayOn) {
    const { role, content, parent } = this.#message;
    const buttons = content ? [copyButton(() => this.#message.content, this.#part(".text"))] : [];
    if (role === "user") return [...buttons, quietButton("Edit", () => this.#edit())];
    const finish = () => goOn(this.#conversation, this.#message, { makesRoom: wayOn === LEAVE_OUT });
    if (wayOn) buttons.unshift(quietButton(wayOn, finish, { className: "quiet way-on" }));
    return [...buttons, quietButton("Regenerate", () => answer(this.#conversation, parent))];
  }

  #versionSwitch(versions) {
    if (versions.length < 2) return [];
    const index = versions.indexOf(this.#message);
    const arrow = (label, name, target) => {
      const properties = { name, ariaLabel: `${name} version`, disabled: !target };
      return quietButton(label, () => this.#conversation.show(target), properties);
    };
    return [
      arrow("‹", "Previous", versions[index - 1]),
      element("span", { className: "version" }, `${index + 1} / ${versions.length}`),
      arrow("›", "Next", versions[index + 1]),
    ];
  }

  // Focuses the arrow of this name, or at the end of the versions the other arrow.
  focusArrow(name) {
    (this.#part(`[name=${name}]:enabled`) ?? this.#part("[name]:enabled"))?.focus();
  }
}
