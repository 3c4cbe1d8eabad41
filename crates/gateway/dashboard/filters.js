// Controls that narrow a listing. Their values are in the URL, so a filtered view can be linked to.

import { h } from "./dom.js";
import { words } from "./format.js";
import { field, href } from "./widgets.js";

/**
 * @param {import("./main.js").Page} page
 * @param {string} view
 * @param {Record<string, string[] | null>} kinds each filter's name, with its choices unless it is free text
 */
export function filters(page, view, kinds) {
  const values = {};
  for (const [name, choices] of Object.entries(kinds)) {
    const value = page.params.get(name) ?? "";
    values[name] = !choices || choices.includes(value) ? value : "";
  }
  // What the controls hold now. A change to one applies them all, so that text which has just been typed is kept.
  const entered = { ...values };
  const apply = (name, value) => {
    entered[name] = value;
    page.go(href(view, entered));
  };

  const select = (name, unset) =>
    h(
      "select",
      { value: values[name], onchange: ({ target }) => apply(name, target.value) },
      h("option", { value: "" }, unset),
      kinds[name].map((value) => h("option", { value }, words(value))),
    );
  const input = (name, type) =>
    h("input", {
      type,
      value: values[name],
      oninput: ({ target }) => (entered[name] = target.value.trim()) || (type === "search" && apply(name, "")),
      onchange: ({ target }) => apply(name, target.value.trim()),
    });
  const checkbox = (name) =>
    h("input", {
      type: "checkbox",
      checked: Boolean(values[name]),
      onchange: ({ target }) => apply(name, target.checked),
    });
  return {
    values,
    isSet: Object.values(values).some(Boolean),
    /** `unset` names the choice that applies when the filter has no value. */
    control: (name, label, unset = "All") => field(label, kinds[name] ? select(name, unset) : input(name, "search")),
    date: (name, label) => field(label, input(name, "date")),
    check: (name, label) => h("label.check", null, checkbox(name), label),
  };
}
