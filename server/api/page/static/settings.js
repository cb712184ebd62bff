// The dialog of settings.

import { currentKey, setKey } from "./api.js";
import { byId } from "./dom.js";
import { storedSettings } from "./storage.js";

const dialog = byId("settings");
const fields = [...dialog.querySelectorAll("[name]")];

let settings = storedSettings.load({});

// The fields that are not empty, by name.
export const currentSettings = () => settings;

export function openSettings() {
  for (const field of fields) field.value = settings[field.name] ?? "";
  byId("key").value = currentKey();
  dialog.showModal();
}

export function setUpSettings(onNewKey) {
  byId("cancel-settings").addEventListener("click", () => dialog.close());
  dialog.addEventListener("submit", () => {
    const entries = fields
      .filter((field) => field.value.trim() !== "")
      .map((field) => [field.name, field.type === "number" ? field.valueAsNumber : field.value]);
    settings = Object.fromEntries(entries);
    storedSettings.save(settings);
    const key = byId("key").value.trim();
    if (key !== currentKey()) {
      setKey(key);
      onNewKey();
    }
  });
}
