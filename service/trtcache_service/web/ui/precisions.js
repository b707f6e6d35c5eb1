// Maps TensorRT's type names to the usual ones (Half is FP16), and draws bars that are divided by precision.

import { h } from "./dom.js";
import { count, percent } from "./format.js";

export const PRECISIONS = ["fp32", "fp16", "bf16", "int8", "fp8", "int4", "fp4"];
export const REQUESTABLE = ["fp32", "fp16", "bf16", "int8", "fp8", "int4"];

// This order must match the order that the service uses for `layers_by_precision`.
const NARROWEST_FIRST = new Map([
  ["Int8", "INT8"],
  ["FP8", "FP8"],
  ["Half", "FP16"],
  ["BFloat16", "BF16"],
  ["Float", "FP32"],
]);
const ORDER = [...NARROWEST_FIRST.values()];

export const typeName = (type = "None") => NARROWEST_FIRST.get(type) ?? (type === "None" ? "none" : type.toUpperCase());
export const precisionTag = (name) => h("span.precision", { "data-precision": name }, name);

// Returns a layer's precision. Engine info from older releases does not state it, so it is then the narrowest type
// among the layer's inputs, or among its outputs if it has no inputs.
export function layerPrecision({ Inputs, Outputs }, stated) {
  if (stated) return typeName(stated);
  const types = (Inputs.length ? Inputs : Outputs).map((tensor) => tensor.Datatype);
  return typeName([...NARROWEST_FIRST.keys()].find((type) => types.includes(type)) ?? types[0]);
}

// Counts precision names, and returns [name, count] pairs with the narrowest precision first.
export function tally(names) {
  const counts = new Map();
  for (const name of names) counts.set(name, (counts.get(name) ?? 0) + 1);
  return ordered([...counts]);
}

export function ordered(pairs) {
  const rank = (name) => (ORDER.includes(name) ? ORDER.indexOf(name) : ORDER.length);
  return pairs.toSorted(([a], [b]) => rank(a) - rank(b) || a.localeCompare(b));
}

export const total = (pairs) => pairs.reduce((sum, [, layers]) => sum + layers, 0);

// Draws [precision, count] pairs as a stacked bar, which has full width if the counts add up to `full`.
export function stackedBar(pairs, full = total(pairs)) {
  const text = ([name, layers]) => `${count(layers)} ${name}`;
  const piece = (pair) => h("span", { "data-precision": pair[0], title: text(pair), style: { flexGrow: pair[1] } });
  const style = { width: `${(100 * total(pairs)) / (full || 1)}%` };
  return h("div.bar", { role: "img", "aria-label": pairs.map(text).join(", "), style }, pairs.map(piece));
}

export function legendEntry([name, layers], all) {
  return [precisionTag(name), " ", h("b", count(layers)), " ", h("span.muted", percent(layers / all))];
}
