// File inputs.

import { Problem } from "../service/problem.js";
import { h } from "../ui/dom.js";
import { field } from "../ui/widgets.js";

// Creates a file input for each {name, label, hint, required, multiple}, where `name` is the form part to send it in.
export function fileFields(parts) {
  const inputs = parts.map(({ name, required, multiple }) => h("input", { type: "file", name, required, multiple }));

  // Returns a file input with a Clear button, because browsers have no reliable way to deselect a file.
  function row({ label, hint }, index) {
    const input = inputs[index];
    const clear = h("button", { type: "button", hidden: true, "aria-label": `Clear ${label.toLowerCase()}` }, "Clear");
    input.addEventListener("change", () => (clear.hidden = input.files.length === 0));
    clear.addEventListener("click", () => {
      input.value = "";
      input.focus();
      input.dispatchEvent(new Event("change", { bubbles: true }));
    });
    return h("div.file", field(label, input, hint), clear);
  }

  async function appendTo(body) {
    for (const { name, files } of inputs) for (const file of files) body.append(name, await readable(file));
    return body;
  }

  const chosen = (name) => inputs.find((input) => input.name === name).files[0];
  return { element: parts.map(row), chosen, appendTo };
}

// Checks that a chosen file is still readable. A browser refuses to upload a file that changed after it was chosen, and
// reports this as a network error.
export async function readable(file) {
  try {
    await file.slice(0, 1).arrayBuffer();
    return file;
  } catch {
    const detail = `${file.name} has changed or gone since it was chosen. Choose it again.`;
    throw new Problem({ code: "unreadable_file", detail });
  }
}
