// Confirmation dialogs, and toasts that report an action's result.

import { h, patch } from "./dom.js";
import { button, field, nameField } from "./widgets.js";

let fading;

/** @param {"good" | "bad"} tone */
export function toast(text, tone = "good") {
  const place = document.getElementById("toast");
  patch(place, [h("p.notice", { class: tone }, text)]);
  clearTimeout(fading);
  fading = setTimeout(() => patch(place, []), tone === "bad" ? 12_000 : 4000);
}

/**
 * @param {{title: string, text: string, action: string, danger?: boolean, askWhy?: boolean, askName?: boolean}} question
 * @returns {Promise<{why: string} | null>} null if the user cancelled
 */
export function confirm({ title, text, action, danger, askWhy, askName }) {
  const dialog = document.createElement("dialog");
  let why = "";
  dialog.setAttribute("aria-labelledby", "dialog-title");
  dialog.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing || !event.target.matches("input")) return;
    // Otherwise the same Enter would also press the button that regains the focus.
    event.preventDefault();
    dialog.close("yes");
  };
  patch(dialog, [
    h("h2", { id: "dialog-title" }, title),
    h("p.lines", null, text),
    askName && nameField(),
    askWhy &&
      field("Reason (optional)", h("input", { maxlength: 1000, oninput: (event) => (why = event.target.value) })),
    h(
      "div.controls",
      null,
      button("Go back", () => dialog.close()),
      button(action, () => dialog.close("yes"), { class: danger ? "danger" : "primary" }),
    ),
  ]);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes" ? { why } : null);
    };
  });
}
