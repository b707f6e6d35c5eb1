// The target selector. Classic TensorRT builds only for an installed GPU, while TensorRT-RTX builds for any compute
// capability that it supports.

import { fill, h } from "../ui/dom.js";
import { hardware, library } from "../ui/format.js";
import { field, select } from "../ui/widgets.js";

// With `isRebuild`, whatever is not chosen stays as in the engine's own request.
export function targetChoice(targets, { isRebuild = false } = {}) {
  const name = (it) => `${library(it)} on ${it.platform}${it.gpu ? `, ${hardware({ target: it })}` : ""}`;
  const choices = targets.map((it, index) => [String(index), name(it)]);
  if (isRebuild && targets.length > 1) choices.unshift(["", "The same GPU, with the present TensorRT"]);
  const which = select({ onchange: offer }, choices);
  const boxes = h("fieldset.row");

  function offer() {
    const target = targets[which.value];
    const box = (value) => h("label.row.tight", h("input", { type: "checkbox", value }), value);
    boxes.hidden = !target || Boolean(target.gpu);
    fill(
      boxes,
      h("legend", `Compute capabilities, if not ${isRebuild ? "the same as before" : "TensorRT's default set"}`),
      !boxes.hidden && target.compute_capability.map(box),
    );
  }

  function read() {
    const target = targets.length > 1 && targets[which.value];
    return {
      ...(target && { backend: target.backend, gpu: target.gpu }),
      compute_capability: [...boxes.querySelectorAll(":checked")].map(({ value }) => value),
    };
  }

  // Selects what the fields can show of a request's target, and returns the rest of it.
  function load({ backend, gpu, compute_capability: capabilities = [], ...rest }) {
    const index = targets.findIndex((it) => (backend ?? it.backend) === it.backend && (gpu ?? it.gpu) === it.gpu);
    if (index >= 0) which.value = index;
    offer();
    const ticked = [...boxes.querySelectorAll("input")].filter(({ value }) => capabilities.includes(value));
    const areShown = ticked.length === capabilities.length;
    for (const box of ticked) box.checked = areShown;
    return { ...rest, ...(index < 0 && { backend, gpu }), ...(!areShown && { compute_capability: capabilities }) };
  }

  offer();
  return { element: [targets.length > 0 && field("Target", which), boxes], read, load };
}
