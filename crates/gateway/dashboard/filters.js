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
  const set = (name) => (event) => page.go(href(view, { ...values, [name]: event.target.value.trim() }));
  const select = (name) =>
    h(
      "select",
      { value: values[name], onchange: set(name) },
      h("option", { value: "" }, "All"),
      kinds[name].map((value) => h("option", { value }, words(value))),
    );
  const input = (name) => h("input", { type: "search", value: values[name], onchange: set(name) });
  return {
    values,
    isSet: Object.values(values).some(Boolean),
    control: (name, label) => field(label, kinds[name] ? select(name) : input(name)),
  };
}
