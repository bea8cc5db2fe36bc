// The sign-in form.

import { renderCodeBlock, renderNote } from "../components.js";
import { h } from "../dom.js";

/** Render a form that passes the entered API key to `onSubmit`, with an optional `errorMessage`. */
export function renderSignInForm(onSubmit, errorMessage) {
  const onsubmit = (event) => {
    event.preventDefault();
    onSubmit(event.target.elements.key.value);
  };
  const keyInput = h("input", {
    name: "key",
    type: "password",
    required: true,
    autofocus: true,
    autocomplete: "off",
  });
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    h("p.muted", "Paste an API key. This browser keeps it until you sign out."),
    h("label.control", h("span", "API key"), keyInput),
    h("p.error-message", { role: "alert" }, errorMessage),
    h("button.primary", "Sign in"),
    renderNote("The service printed a key at its first start. To make another:"),
    renderCodeBlock("evalr-server keys create \\\n  --tenant default --scope read"),
  );
}
