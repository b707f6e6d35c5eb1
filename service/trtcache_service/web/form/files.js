// The file inputs of the build form.

import { Problem } from "../service/problem.js";
import { h } from "../ui/dom.js";
import { field } from "../ui/widgets.js";

const PARTS = [
  ["model", "Model", "ONNX"],
  ["external_data", "External data", "The weight files that the model names, if it has any"],
  [
    "calibration_data",
    "Calibration data",
    ".npy, .npz, or a zip of those or of images; for quantizing and the accuracy check",
  ],
  ["validation_data", "Validation data", "Accuracy is checked on this, if it is given"],
  ["calibration_table", "Calibration table", "Scales for INT8 or FP8, in place of calibration data"],
  ["reference_model", "Reference model", "The float model to check an already quantized model against"],
];

export function fileFields(onChange) {
  const inputs = PARTS.map(([name]) =>
    h("input", { type: "file", name, required: name === "model", multiple: name === "external_data" }),
  );

  // Returns a file input with a Clear button, because browsers have no reliable way to deselect a file.
  function row([, label, hint], index) {
    const input = inputs[index];
    const clear = h("button", { type: "button", hidden: true, "aria-label": `Clear ${label.toLowerCase()}` }, "Clear");
    input.addEventListener("change", () => (clear.hidden = input.files.length === 0));
    clear.addEventListener("click", () => {
      input.value = "";
      clear.hidden = true;
      input.focus();
      onChange();
    });
    return h("div.file", field(label, input, hint), clear);
  }

  return {
    element: PARTS.map(row),
    modelName: () => inputs[0].files[0]?.name,
    async body(options) {
      const body = new FormData();
      body.append("options", JSON.stringify(options));
      for (const { name, files } of inputs) for (const file of files) body.append(name, await readable(file));
      return body;
    },
  };
}

// Checks that a chosen file is still readable. A browser refuses to upload a file that changed after it was chosen, and
// reports this as a network error.
async function readable(file) {
  try {
    await file.slice(0, 1).arrayBuffer();
    return file;
  } catch {
    const detail = `${file.name} has changed or gone since it was chosen. Choose it again.`;
    throw new Problem({ code: "unreadable_file", detail });
  }
}
