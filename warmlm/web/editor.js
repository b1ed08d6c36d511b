// The editor that takes the place of a user's message. What is typed in it is part of the conversation's draft.

import { showAttachments } from "./attachments.js";
import { byId, focusComposer, isEscapeKey, isSendKey, setFieldText } from "./dom.js";
import { modelOf, whyModelRefuses } from "./models.js";
import { ask } from "./reply.js";

// What was typed in an editor that has closed comes back.
export function beginEdit({ draft }, { id, content, attachments }) {
  draft.updateEdit(id, { text: content, attachments, ...draft.edits[id], isOpen: true });
}

// Gives the editor's element. It calls `onClose` when the user leaves it without sending.
export function makeEditor(conversation, message, onClose) {
  const { draft } = conversation;
  const editor = byId("editor").content.firstElementChild.cloneNode(true);
  const field = editor.querySelector("textarea");
  const error = editor.querySelector(".error");

  function drawAttachments() {
    showAttachments(editor.querySelector("ul"), draft.edits[message.id].attachments, (attachments) => {
      draft.updateEdit(message.id, { attachments });
      error.textContent = "";
      drawAttachments();
      field.focus();
    });
  }

  function send() {
    const edit = draft.edits[message.id];
    if (!edit || !(edit.text.trim() || edit.attachments.length)) return;
    error.textContent = whyModelRefuses(modelOf(conversation), edit.attachments);
    if (error.textContent) return;
    ask(conversation, message.parent, edit.text, edit.attachments);
    draft.dropEdit(message.id);
    focusComposer();
  }

  setFieldText(field, draft.edits[message.id].text);
  drawAttachments();
  field.oninput = () => {
    setFieldText(field, field.value);
    draft.updateEdit(message.id, { text: field.value });
  };
  editor.onkeydown = (event) => {
    if (isEscapeKey(event)) {
      event.preventDefault();
      draft.updateEdit(message.id, { isOpen: false });
      onClose();
    } else if (event.target === field && isSendKey(event)) {
      event.preventDefault();
      if (!event.repeat) send();
    }
  };
  editor.querySelector(".send").onclick = (event) => event.detail < 2 && send(); // it lies where Edit was clicked
  editor.querySelector(".cancel").onclick = () => {
    draft.dropEdit(message.id);
    onClose();
  };
  return editor;
}
