// The dialog for a conversation's system prompt and sampling settings. Each field is named as the API names it.

import { byId } from "./dom.js";

const dialog = byId("settings-dialog");
const form = byId("settings");
const asDefaults = byId("as-defaults");
const fields = [...form.elements].filter((field) => field.name);

// Calls `onSave` with the new settings, and whether new chats should start with them. An empty field is left out, so
// the server's default applies. The dialog closes once the promise that `onSave` returns has resolved.
export function editSettings(conversation, onSave) {
  for (const field of fields) field.value = conversation.record.settings[field.name] ?? "";
  const before = new Map(fields.map((field) => [field, field.value]));
  asDefaults.checked = asDefaults.defaultChecked = !conversation.record.leaf && !conversation.draft.settings;
  form.onsubmit = async (event) => {
    event.preventDefault();
    const settings = { ...conversation.record.settings }; // another tab may have changed them meanwhile
    for (const field of fields.filter((each) => each.value !== before.get(each))) {
      if (field.value.trim()) settings[field.name] = field.type === "number" ? field.valueAsNumber : field.value;
      else delete settings[field.name];
    }
    await onSave(settings, asDefaults.checked);
    dialog.close();
  };
  dialog.showModal();
}

byId("cancel-settings").onclick = () => dialog.close();
