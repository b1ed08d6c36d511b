// The server's chat models, and the picker that lists them, with those that are loaded first.

import { byId, element } from "./dom.js";

const picker = byId("model");
let models = [];
let isListComplete = false; // a server that is starting lists only some

export function setModels(entries, isComplete) {
  isListComplete = isComplete;
  models = entries
    .filter((entry) => mayBeAbleTo(entry, "chat"))
    .map(({ id, loaded = true, capabilities }) => ({ id, loaded, capabilities }))
    .sort((a, b) => b.loaded - a.loaded);
}

// A server that is starting lists no capabilities yet.
function mayBeAbleTo(model, capability) {
  return !model?.capabilities?.length || model.capabilities.includes(capability);
}

function find(id) {
  return models.find((model) => model.id === id);
}

// A chat that has begun keeps its model, even if the server no longer has it. A new one takes what there is.
export function modelOf({ record, branch }) {
  const own = [record.model, branch.findLast(({ model }) => model)?.model].filter(Boolean);
  const mayChange = !own.length || (!branch.length && isListComplete);
  return own.find(find) ?? (mayChange ? models[0]?.id : own[0]);
}

export function mayReadImages(id) {
  return mayBeAbleTo(find(id), "vision");
}

// Gives the reason why a message with these attachments can't go to the model, or "".
export function whyModelRefuses(id, attachments) {
  if (id && isListComplete && !find(id)) return `${id} is not served here now. Pick another model.`;
  const picture = attachments.find(({ image }) => image);
  if (!picture || mayReadImages(id)) return "";
  return `${picture.name} is an image, and this model reads only text. Pick one that reads images.`;
}

export function drawPicker(conversation) {
  const chosen = modelOf(conversation);
  const groups = Object.entries({
    Loaded: models.filter(({ loaded }) => loaded),
    "Loads when asked": models.filter(({ loaded }) => !loaded),
    "Not served": chosen && !find(chosen) ? [{ id: chosen }] : [],
  }).filter(([, members]) => members.length);
  const contents = JSON.stringify([chosen, groups]);
  if (picker.dataset.contents === contents) return; // rebuilding would close an open picker
  picker.dataset.contents = contents;
  picker.replaceChildren(...groups.map(([label, members]) => element("optgroup", { label }, ...members.map(option))));
  picker.value = chosen;
}

// The publisher's name is shown only where it tells two models apart.
function option({ id }) {
  const shortName = (name) => name.split("/").pop();
  const hasNamesake = models.some((other) => other.id !== id && shortName(other.id) === shortName(id));
  return element("option", { value: id, title: id }, hasNamesake ? id : shortName(id));
}

export function onModelPicked(listener) {
  picker.onchange = () => listener(picker.value);
}
