// Modal dialogs. The browser keeps the focus inside one, and gives it back when the dialog closes.

import { h } from "./dom.js";

// Shows a <dialog> element, and resolves to its return value once it has closed.
export function showDialog(dialog) {
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue);
    });
  });
}

// Asks a question, and resolves to whether the user pressed the button `label`. Leaving the view counts as no.
export async function confirmed(question, label, ...content) {
  const cancel = () => dialog.close();
  const buttons = [
    h("button.primary", { value: "yes" }, label),
    h("button", { type: "button", onclick: cancel }, "Go back"),
  ];
  // The heading takes the focus, so that an Enter key that is still held down confirms nothing.
  const heading = h("h2", { tabindex: -1, autofocus: true }, question);
  const form = h("form.stack", { method: "dialog" }, heading, content, h("div.row", buttons));
  const dialog = h("dialog.question", { "aria-label": question }, form);
  addEventListener("hashchange", cancel);
  const answer = await showDialog(dialog);
  removeEventListener("hashchange", cancel);
  return answer === "yes";
}
