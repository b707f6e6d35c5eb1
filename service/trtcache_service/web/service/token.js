// Stores the bearer token for the life of the browser tab. It is sent only in the Authorization header.

import { h } from "../ui/dom.js";

// The path is part of the name, because several services can share an origin.
const NAME = `trtcache token ${location.pathname}`;
let asking = null;

export const token = () => sessionStorage.getItem(NAME);

export function forgetToken() {
  sessionStorage.removeItem(NAME);
}

// Asks the user for a token, and resolves to whether one was entered. Concurrent requests share one dialog.
export function askForToken(reason) {
  asking ??= ask(reason).finally(() => (asking = null));
  return asking;
}

function ask(reason) {
  // An HTTP header can hold only visible ASCII characters.
  const input = h("input", { type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const form = h(
    "form.stack",
    { method: "dialog" },
    h("h2", "Token"),
    h("p", reason),
    h("label.field", h("span", "Token"), input, h("small", "It is kept in this tab, until you close it.")),
    h("div.row", h("button.primary", { value: "use" }, "Use token"), cancel),
  );
  const dialog = h("dialog", { "aria-label": "A token is needed" }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      const isGiven = dialog.returnValue === "use";
      if (isGiven) sessionStorage.setItem(NAME, input.value.trim());
      dialog.remove();
      offerToForget();
      resolve(isGiven);
    });
  });
}

function offerToForget() {
  document.querySelector("#forget-token").hidden = !token();
}

offerToForget();
