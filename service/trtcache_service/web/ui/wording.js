// The service's messages name options and flags. This puts the names of the page's own fields in their place.

import { h } from "./dom.js";

const FIELDS = new Map([
  ["accuracy.min_cosine", "Least cosine"],
  ["accuracy.on_miss", "If accuracy is missed"],
  ["builder.optimization_level", "Optimization level"],
  ["calibration.method", "Calibration method"],
  ["calibration_data", "Calibration data"],
  ["calibration_table", "Calibration table"],
  ["external_data", "External data"],
  ["keep_float", "Keep in float"],
  ["min_cosine", "Least cosine"],
  ["min_top1_agreement", "Least top-1 agreement"],
  ["quantization.block_size", "Block size"],
  ["quantization.smoothing", "Smoothing"],
  ["reference_model", "Reference model"],
  ["target.compute_capability", "Compute capabilities"],
  ["validation_data", "Validation data"],
  ["--compute-capability", "Compute capabilities"],
  ["--platform", "Platform"],
  ["--target-version", "TensorRT version"],
]);

// Quoted text is matched first and left alone, because it holds users' names for nodes, tensors and files.
const NAMES = [...FIELDS.keys()].join("|").replaceAll(".", "\\.");
const QUOTED_OR_NAME = new RegExp(`(?<!\\w)'[^']*'|"[^"]*"|(?<![\\w./-])(${NAMES})(?![\\w/=-]|\\.\\w)`, "g");

export function withFieldNames(text) {
  const pieces = [];
  let end = 0;
  for (const { 1: name, index } of text.matchAll(QUOTED_OR_NAME)) {
    if (!name) continue;
    pieces.push(text.slice(end, index), h("b", { title: name }, `“${FIELDS.get(name)}”`));
    end = index + name.length;
  }
  return [...pieces, text.slice(end)];
}
