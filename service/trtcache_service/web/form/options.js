// The build form's fields for common options, and a JSON field for all other options.

import { fill, h } from "../ui/dom.js";
import { hardware, indented, library } from "../ui/format.js";
import { field, select } from "../ui/widgets.js";
import { invalid, profileEditor } from "./profiles.js";

const QUANTIZED = ["int8", "fp8", "int4"];

const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
const choice = (...values) =>
  select(
    {},
    values.map((value, index) => [index ? value : "", value]),
  );
const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

// Creates the option fields. A field is not sent if it has its default value or does not apply to the precision.
export function optionFields(targets, onChange) {
  const precision = choice("fp32", "fp16", "bf16", "int8", "fp8", "int4");
  // The value is always sent, because the API's default for INT8 is fp32.
  const remainder = select(
    {},
    ["auto", "fp16", "fp32"].map((value) => [value, value]),
  );
  const smoothing = choice("on", "off");
  const blockSize = choice("64", "16", "32", "128");
  const method = choice("entropy", "minmax", "percentile", "mse");
  const minCosine = h("input", { type: "number", min: -1, max: 1, step: "any", placeholder: "0.99" });
  const onMiss = choice("repair", "fail", "warn");
  const level = select(
    {},
    ["0", "1", "2", "", "4", "5"].map((value) => [value, value || "3"]),
  );
  const keepFloat = h("textarea", { rows: 2, spellcheck: "false", placeholder: "/head/*" });
  const labels = h("textarea", { rows: 2, spellcheck: "false", placeholder: "team=vision" });
  const partition = h("input", { type: "checkbox" });
  const json = h("textarea", { rows: 4, spellcheck: "false", placeholder: '{"builder": {"workspace_mib": 2048}}' });
  const target = targetChoice(targets);
  const profile = profileEditor(onChange);

  const methodField = field("Calibration method", method);
  const blockSizeField = field("Block size", blockSize);
  const forQuantized = [methodField, blockSizeField, field("Other layers", remainder), field("Smoothing", smoothing)];
  const forLowering = [field("Least cosine", minCosine), field("If accuracy is missed", onMiss)];
  const keepFloatField = field("Keep in float", keepFloat, "Node names or globs, one a line");

  function adapt() {
    const isWeightsOnly = precision.value === "int4";
    for (const it of forQuantized) it.hidden = !QUANTIZED.includes(precision.value);
    methodField.hidden ||= isWeightsOnly;
    blockSizeField.hidden = !isWeightsOnly;
    minCosine.placeholder = isWeightsOnly ? "0.95" : "0.99";
    for (const it of [...forLowering, keepFloatField]) it.hidden = !precision.value;
    minCosine.disabled = !precision.value; // Otherwise an invalid value in the hidden field would block the form.
  }

  function read(modelName) {
    const value = (control) => (control.closest("[hidden]") ? "" : control.value);
    const numeric = (control) => (value(control) ? Number(control.value) : undefined);
    const fromFields = pruned({
      precision: precision.value,
      remainder: value(remainder),
      calibration: { method: value(method) },
      quantization: { smoothing: value(smoothing) ? false : undefined, block_size: numeric(blockSize) },
      accuracy: { min_cosine: numeric(minCosine), on_miss: value(onMiss) },
      keep_float: lines(value(keepFloat)),
      profiles: profile.read(),
      target: target.read(),
      builder: { optimization_level: numeric(level) },
      partition: partition.checked || undefined,
    });
    const named = { ...(modelName && { model: modelName }), ...Object.fromEntries(lines(labels.value).map(label)) };
    return merged({ ...fromFields, ...(Object.keys(named).length && { labels: named }) }, parsed(json.value));
  }

  // Fills in suggested profiles. Profiles in the JSON field override the profile rows, so if the JSON field has any,
  // the suggestion goes there.
  function useProfiles(profiles) {
    const given = parsed(json.value);
    if ("profiles" in given) {
      const completed = given.profiles?.length > 1 ? given.profiles.map((it) => ({ ...profiles[0], ...it })) : profiles;
      json.value = indented({ ...given, profiles: completed });
      json.focus();
    } else {
      profile.set(profiles[0]);
    }
    onChange();
  }

  precision.addEventListener("change", adapt);
  adapt();
  const general = [
    h("div.fields", field("Precision", precision), field("Optimization level", level), forQuantized, forLowering),
    target.element,
    h("div.fields", field("Labels", labels, "name=value, one a line"), keepFloatField),
    h("label.row.tight", partition, "Build the supported parts of a model that is not wholly supported"),
  ];
  const more = field("More options, as JSON", json, "Any option of the API. These win over the fields above.");
  return { general, profile: profile.element, more, read, useProfiles };
}

// Creates the target selector. Classic TensorRT builds only for an installed GPU, while TensorRT-RTX builds for any
// compute capability that it supports.
function targetChoice(targets) {
  const name = (it) => `${library(it)} on ${it.platform}${it.gpu ? `, ${hardware({ target: it })}` : ""}`;
  const which = select(
    { onchange: offer },
    targets.map((it, index) => [String(index), name(it)]),
  );
  const boxes = h("fieldset.row");

  function offer() {
    const target = targets[which.value];
    const box = (value) => h("label.row.tight", h("input", { type: "checkbox", value }), value);
    boxes.hidden = !target || Boolean(target.gpu);
    fill(
      boxes,
      h("legend", "Compute capabilities, if not TensorRT's default set"),
      !boxes.hidden && target.compute_capability.map(box),
    );
  }

  offer();
  return {
    element: [targets.length > 0 && field("Target", which), boxes],
    read: () => ({
      ...(targets.length > 1 && { backend: targets[which.value].backend, gpu: targets[which.value].gpu }),
      compute_capability: [...boxes.querySelectorAll(":checked")].map(({ value }) => value),
    }),
  };
}

function label(line) {
  const [name, ...value] = line.split("=");
  return [name.trim(), value.join("=").trim()];
}

function parsed(text) {
  let value;
  try {
    value = JSON.parse(text.trim() || "{}");
  } catch (error) {
    throw invalid(`The JSON field cannot be read: ${error.message}`);
  }
  if (!isObject(value)) throw invalid("The JSON field must hold an object, in braces.");
  return value;
}

function pruned(options) {
  const isEmpty = (value) =>
    value === undefined || value === "" || (typeof value === "object" && Object.keys(value).length === 0);
  const members = Object.entries(options).map(([name, value]) => [name, isObject(value) ? pruned(value) : value]);
  return Object.fromEntries(members.filter(([, value]) => !isEmpty(value)));
}

function merged(base, over) {
  const join = ([name, value]) => [
    name,
    Object.hasOwn(base, name) && isObject(base[name]) && isObject(value) ? merged(base[name], value) : value,
  ];
  return { ...base, ...Object.fromEntries(Object.entries(over).map(join)) };
}
