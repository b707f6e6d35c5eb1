// Shows the accuracy of a reduced-precision engine, and which nodes kept their original precision.

import { h } from "../ui/dom.js";
import { cosine, count, counted, number, percent } from "../ui/format.js";
import { longTable } from "../ui/table.js";
import { facts, note, section } from "../ui/widgets.js";

const REASONS = new Map([
  ["keep_float", "named in keep_float"],
  ["repair", "repair: put back to meet the accuracy limits"],
  ["subgraph", "in a Loop or Scan"],
  ["output layer", "an output layer, where INT4 costs the most accuracy"],
  ["block size", "its input channels are not a multiple of the block size"],
  ["no scale", "no scale for its input"],
  ["small", "too small to gain"],
]);

const COMPARED_WITH = new Map([
  ["reference_model", "the reference model"],
  ["quantized_model", "the uploaded model, which was already quantized"],
]);

const OUTPUT_COLUMNS = [
  { title: "Output", cell: (it) => (it.cosine_of ? `${it.name} (${it.cosine_of})` : it.name), kind: "name" },
  { title: "Cosine", cell: (it) => cosine(it.cosine), kind: "number" },
  { title: "Top-1 agreement", cell: (it) => percent(it.top1_agreement), kind: "number" },
  {
    title: "Largest error",
    cell: (it) => (it.max_error === null ? h("span.bad", "not finite") : number(it.max_error)),
    kind: "number",
  },
];

export function accuracySection({ accuracy, precision }) {
  const { gpu, layers, layers_lowered: lowered } = accuracy;
  const before = accuracy.cosine_before_repair;
  const rescaled = precision === "int4" ? 0 : Object.keys(accuracy.changed_scales ?? {}).length;
  return section(
    "Accuracy",
    facts(
      accuracy.checked && ["Simulated", [verdict(accuracy), `on the CPU, with ${samples(accuracy)}`]],
      COMPARED_WITH.has(accuracy.compared_with) && ["Compared with", COMPARED_WITH.get(accuracy.compared_with)],
      accuracy.held_out_cosine != null && ["Held-out samples", `cosine ${cosine(accuracy.held_out_cosine)}`],
      rescaled > 0 && ["Scales", `those of ${counted(rescaled, "tensor")} differ from the calibration table`],
      before != null && ["Repair", `cosine ${cosine(before)} before, ${cosine(accuracy.cosine)} after`],
      layers > 0 && [`In ${precision.toUpperCase()}`, `${count(lowered)} of ${counted(layers, "ONNX layer")}`],
    ),
    accuracy.checked
      ? outputs("Simulated outputs", accuracy)
      : layers > 0 && note("Not simulated. That needs calibration or validation data."),
    gpu && [
      facts(
        [
          `On ${gpu.name}`,
          gpu.data ? [verdict(gpu), `the engine itself, with ${samples(gpu)}`] : "loaded, but not compared",
        ],
        ...gpu.latency.map((it) => [
          `Profile ${it.profile}`,
          `${number(it.median_ms, 3)} ms, the median of ${counted(it.runs, "run")}`,
        ]),
      ),
      outputs("Outputs on the GPU", gpu),
    ],
  );
}

export function keptFloatSection(accuracy) {
  if (!accuracy?.kept_float.length) return null;
  const reasons = new Map(Object.entries(accuracy.kept_float_reasons));
  const reason = (node) => REASONS.get(reasons.get(node)) ?? reasons.get(node) ?? "";
  const columns = [
    { title: "ONNX node", cell: (node) => node, kind: "name" },
    { title: "Why", cell: reason, kind: "name" },
  ];
  const text = (node) => `${node} ${reason(node)}`;
  return section(
    "Left in float",
    longTable("Nodes left in float", columns, accuracy.kept_float, { text, pageSize: 10 }),
  );
}

function verdict({ met }) {
  return met !== null && [met ? h("b.fine", "Limits met") : h("b.bad", "Limits missed"), " · "];
}

function samples({ samples: many, data }) {
  return data === "random" ? "random inputs" : `${counted(many, "sample")} of the ${data.replace("_", " ")}`;
}

export function outputs(label, { outputs: rows }) {
  return rows.length > 0 && longTable(label, OUTPUT_COLUMNS, rows, { text: ({ name }) => name, pageSize: 8 });
}
