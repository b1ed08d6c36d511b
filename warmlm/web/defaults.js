// The model and the settings that a new chat starts with.

import * as database from "./database.js";
import { onTold } from "./tabs.js";

const ID = "defaults"; // of the record in the store of drafts

export const defaults = { model: undefined, settings: {} };

export async function loadDefaults() {
  Object.assign(defaults, await database.load("drafts", ID));
}

// Only these fields are written, since another tab may have changed the other.
export function saveDefaults(fields) {
  Object.assign(defaults, fields);
  database.setFields("drafts", { ...fields, id: ID });
}

export function onDefaultsSavedElsewhere(listener) {
  onTold("drafts", (id) => id === ID && listener());
}
