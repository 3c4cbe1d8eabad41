// The sign-in form, which asks for a Tidegate key.

import { h } from "./dom.js";
import { code, field } from "./widgets.js";

/**
 * @param {string} refusal why the last key was refused, if one was tried
 * @param {boolean} isChecking a key has been entered, and the gateway has not answered yet
 * @param {(key: string) => void} signIn
 */
export function signInForm(refusal, isChecking, signIn) {
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(event.target.querySelector("input").value.trim());
  };
  // Other characters cannot go in a header.
  const input = { id: "key", type: "password", required: true, autocomplete: "off", pattern: " *[!-~]+ *" };
  return h(
    "form.card.stack.sign-in",
    { onsubmit },
    h("h1", null, "Sign in"),
    h("p", null, "This gateway needs an admin's or a viewer's key. Create one with"),
    h("p", null, code("tidegate keys create NAME --role admin --keys FILE")),
    field("Key", h("input", input)),
    refusal && h("p.error", { role: "alert" }, refusal),
    h("button.primary", { "aria-disabled": isChecking || null }, isChecking ? "Signing in…" : "Sign in"),
    h("small.muted", null, "The key is kept in this tab until you close it or sign out."),
  );
}
