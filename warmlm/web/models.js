// The model picker. It lists the server's chat models, with those that are loaded first.

import { byId, element } from "./dom.js";

const picker = byId("model");
let models = [];
let wanted = null;

export function showModels(entries) {
  const latest = entries
    .filter((entry) => mayBeAbleTo(entry, "chat"))
    .map(({ id, loaded = true, capabilities }) => ({ id, loaded, capabilities }));
  if (JSON.stringify(latest) === JSON.stringify(models)) return; // rebuilding would close an open picker
  models = latest;
  const loaded = optionGroup("Loaded", (model) => model.loaded);
  const others = optionGroup("Loads when asked", (model) => !model.loaded);
  picker.replaceChildren(...[loaded, others].filter((group) => group.children.length));
  selectModel(wanted);
}

// A model that has never been loaded may list no capabilities yet.
function mayBeAbleTo(model, capability) {
  return !model?.capabilities?.length || model.capabilities.includes(capability);
}

function optionGroup(label, belongs) {
  const options = models.filter(belongs).map(({ id }) => element("option", { value: id, title: id }, id.split("/").pop()));
  return element("optgroup", { label }, ...options);
}

// A model that the server no longer has gives way to the first in the list.
export function selectModel(id) {
  wanted = id;
  picker.value = id;
  if (picker.selectedIndex < 0) picker.selectedIndex = 0;
}

export function selectedModel() {
  return picker.value || wanted || undefined;
}

export function selectedModelMayReadImages() {
  return mayBeAbleTo(models.find((model) => model.id === picker.value), "vision");
}

export function onModelPicked(listener) {
  picker.onchange = () => {
    wanted = picker.value;
    listener(picker.value);
  };
}
