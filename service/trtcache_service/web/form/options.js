// The build form's fields for common options, and a JSON field for all other options.

import { h } from "../ui/dom.js";
import { indented } from "../ui/format.js";
import { REQUESTABLE } from "../ui/precisions.js";
import { field, select } from "../ui/widgets.js";
import { profileEditor } from "./profiles.js";
import { targetChoice } from "./target.js";
import { labelsOf, lines, merged, parsed, pruned } from "./values.js";

const QUANTIZED = ["int8", "fp8", "int4"];

// Returns a <select> element whose first value is the service's default, and so is not sent.
const choice = (...values) =>
  select(
    {},
    values.map((value, index) => [index ? value : "", value]),
  );

// Creates the option fields. A field is not sent if it has its default value or does not apply to the precision.
export function optionFields(targets, onChange) {
  const precision = choice(...REQUESTABLE);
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

  function read() {
    const value = (control) => (control.closest("[hidden]") ? "" : control.value);
    const numeric = (control) => (value(control) ? Number(control.value) : undefined);
    const fromFields = pruned({
      precision: precision.value,
      remainder: value(remainder),
      calibration: { method: value(method) },
      quantization: { smoothing: value(smoothing) ? false : undefined, block_size: numeric(blockSize) },
      accuracy: { min_cosine: numeric(minCosine), on_miss: value(onMiss) },
      keep_float: lines(value(keepFloat)),
      target: target.read(),
      builder: { optimization_level: numeric(level) },
      partition: partition.checked || undefined,
    });
    const named = labelsOf(labels.value);
    const all = { ...fromFields, ...profile.read(), ...(Object.keys(named).length && { labels: named }) };
    return merged(all, parsed(json.value));
  }

  // Fills an empty form with an earlier request's options. What no field can show goes into the JSON field.
  function load(options, givenLabels) {
    const rest = structuredClone(options);

    // Moves one option into its field, unless the field is hidden or lacks that value.
    function take(control, group, name, textOf = String) {
      if (group?.[name] === undefined || control.closest("[hidden]")) return;
      const text = textOf(group[name]);
      if (control.options && ![...control.options].some(({ value }) => value === text)) return;
      control.value = text;
      delete group[name];
    }

    take(precision, rest, "precision");
    adapt();
    if (precision.value === "int8") remainder.value = "fp32"; // A stored request leaves the API's default out.
    take(remainder, rest, "remainder");
    take(method, rest.calibration, "method");
    take(smoothing, rest.quantization, "smoothing", (isOn) => (isOn ? "" : "off"));
    take(blockSize, rest.quantization, "block_size");
    take(minCosine, rest.accuracy, "min_cosine");
    take(onMiss, rest.accuracy, "on_miss");
    take(level, rest.builder, "optimization_level");
    take(keepFloat, rest, "keep_float", (names) => names.join("\n"));
    partition.checked = Boolean(rest.partition);
    labels.value = Object.entries(givenLabels)
      .map((pair) => pair.join("="))
      .join("\n");
    const { profiles, ...others } = profile.load(rest);
    const left = { ...pruned({ ...others, partition: undefined, target: target.load(rest.target ?? {}) }), profiles };
    json.value = JSON.stringify(left) === "{}" ? "" : indented(JSON.parse(JSON.stringify(left)));
  }

  precision.addEventListener("change", adapt);
  adapt();
  const general = [
    h("div.fields", field("Precision", precision), field("Optimization level", level), forQuantized, forLowering),
    target.element,
    h("div.fields", field("Labels", labels, "name=value, one a line"), keepFloatField),
    h("label.row.tight", partition, "Build the supported parts of a model that is not wholly supported"),
  ];
  const more = field("More options, as JSON", json, "Any option of the API. These win over the other fields.");
  return { general, profile, more, read, load };
}
