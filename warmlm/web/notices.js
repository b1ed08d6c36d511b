// Shows notices above the composer, each with buttons that lead on from it.

import { byId, element, focusComposer, quietButton } from "./dom.js";

const shown = new Map();

// A notice replaces the last one on its topic. `actions` maps each button's label to what it does.
export function showNotice(topic, text, actions = {}) {
  clearNotice(topic);
  const all = { ...actions, Dismiss: () => clearNotice(topic) };
  const buttons = Object.entries(all).map(([label, action]) => quietButton(label, action));
  shown.set(topic, element("p", {}, element("span", {}, text), ...buttons));
  byId("notices").append(shown.get(topic));
}

export function clearNotice(topic) {
  if (shown.get(topic)?.contains(document.activeElement)) focusComposer();
  shown.get(topic)?.remove();
  shown.delete(topic);
}
