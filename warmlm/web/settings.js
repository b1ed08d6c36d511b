// The dialog for a conversation's system prompt and sampling settings. Each field is named as the API names it.

import { byId } from "./dom.js";

const dialog = byId("settings-dialog");
const form = byId("settings");
const fields = [...form.elements].filter((field) => field.name);

// Calls `onSave` with the new settings. An empty field is left out, so the server's default applies.
export function editSettings(settings, onSave) {
  for (const field of fields) field.value = settings[field.name] ?? "";
  form.onsubmit = () => {
    const filled = fields.filter((field) => field.value.trim());
    const entries = filled.map((field) => [field.name, field.type === "number" ? field.valueAsNumber : field.value]);
    onSave(Object.fromEntries(entries));
  };
  dialog.showModal();
}

byId("cancel-settings").onclick = () => dialog.close();
