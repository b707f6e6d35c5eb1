// Stores the bearer token for the life of the browser tab. It is sent only in the Authorization header.

import { showDialog } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { Problem } from "./problem.js";

// The path is part of the name, because several services can share an origin.
const NAME = `trtcache token ${location.pathname}`;
let asking = null;

export const token = () => sessionStorage.getItem(NAME);

export function forgetToken() {
  sessionStorage.removeItem(NAME);
}

// Asks the user for a token, and resolves to whether a working one was entered. Concurrent requests share one dialog.
export function askForToken(reason) {
  asking ??= ask(reason).finally(() => (asking = null));
  return asking;
}

function ask(reason) {
  // An HTTP header can hold only visible ASCII characters.
  const input = h("input", { type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  const fault = h("p.bad", { role: "alert", hidden: true });
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");

  async function onsubmit(event) {
    event.preventDefault();
    const given = input.value.trim();
    const refusal = await refusalOf(given);
    if (!dialog.open) return;
    if (refusal) {
      Object.assign(fault, { hidden: false, textContent: refusal });
      input.select();
    } else {
      sessionStorage.setItem(NAME, given);
      dialog.close("use");
    }
  }

  const form = h(
    "form.stack",
    { onsubmit },
    h("h2", "Token"),
    h("p", reason),
    h("label.field", h("span", "Token"), input, h("small", "It is kept in this tab, until you close it.")),
    fault,
    h("div.row", h("button.primary", "Use token"), cancel),
  );
  const dialog = h("dialog", { "aria-label": "A token is needed" }, form);
  return showDialog(dialog).then((value) => value === "use");
}

// Tries a token before it replaces the stored one. Resolves to the reason why it does not work, or to null.
async function refusalOf(given) {
  try {
    const response = await fetch("./token", { headers: { Authorization: `Bearer ${given}` } });
    return response.ok ? null : Problem.ofAnswer(response.status, await response.text()).message;
  } catch {
    return Problem.unreachable().message;
  }
}
