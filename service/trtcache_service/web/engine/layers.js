// Shows an engine's fused layers as charts by precision and as a searchable table.

import { h, svg } from "../ui/dom.js";
import { NONE, count, counted, plain, shape } from "../ui/format.js";
import { layerPrecision, legendEntry, precisionTag, stackedBar, tally, total, typeName } from "../ui/precisions.js";
import { longTable } from "../ui/table.js";
import { disclosure, facts, note, select } from "../ui/widgets.js";

const TYPES_CHARTED = 6;
const STRIP_COLUMNS = 300;
const NODES_SHOWN = 6;

export function layerContent(info) {
  const layers = info.Layers.map((layer, index) => ({
    layer,
    index,
    precision: layerPrecision(layer, info.trtcache.layer_precisions?.[index]),
    nodes: nodesOf(layer),
  }));
  if (layers.length === 0) return note("The info lists no layers.");
  const counts = tally(layers.map(({ precision }) => precision));
  const types = [...Map.groupBy(layers, ({ layer }) => layer.LayerType)].sort(([, a], [, b]) => b.length - a.length);

  const onchange = () =>
    table.narrow(
      ({ precision, layer }) =>
        ["", precision].includes(byPrecision.value) && ["", layer.LayerType].includes(byType.value),
    );
  const choices = (any, pairs) => [["", any], ...pairs.map(([name]) => [name, name])];
  const byPrecision = select({ "aria-label": "Precision of layers", onchange }, choices("Any precision", counts));
  const byType = select({ "aria-label": "Type of layers", onchange }, choices("Any type", types));
  const table = longTable("Layers", COLUMNS, layers, { text: searchText, controls: [byPrecision, byType] });

  const source = info.trtcache.source === "inspector" ? "TensorRT's inspector" : "the build log";
  const byPrecisionChart = h(
    "div.stack",
    h(
      "ul.legend",
      { "aria-label": "Layers by precision" },
      counts.map((pair) => h("li", legendEntry(pair, layers.length))),
    ),
    stackedBar(counts),
    orderStrip(layers),
    h(
      "small",
      `${counted(layers.length, "layer")}, from ${source}; the lower strip has them in the order in which they run. `,
      "Each counts under the narrowest type that it reads.",
    ),
  );
  return [h("div.pair", byPrecisionChart, typeChart(types)), table];
}

// Draws the layers' precisions in execution order, which shows where an engine falls back to higher precision. If
// several layers share a column, the column is divided in proportion to their precisions.
function orderStrip(layers) {
  const step = Math.ceil(layers.length / STRIP_COLUMNS);
  const outlines = new Map();
  for (let first = 0; first < layers.length; first += step) {
    const column = layers.slice(first, first + step);
    let top = 0;
    for (const [precision, many] of tally(column.map((it) => it.precision))) {
      const share = many / column.length;
      outlines.set(precision, `${outlines.get(precision) ?? ""}M${first},${top}v${share}h${column.length}V${top}Z`);
      top += share;
    }
  }
  const changes = layers.filter(({ precision }, index) => index > 0 && precision !== layers[index - 1].precision);
  const label = `The precision changes ${counted(changes.length, "time")}`;
  return svg(
    "svg.strip",
    { viewBox: `0 0 ${layers.length} 1`, preserveAspectRatio: "none", role: "img", "aria-label": label },
    [...outlines].map(([precision, d]) => svg("path", { d, "data-precision": precision }, svg("title", precision))),
  );
}

function typeChart(types) {
  const rest = types.slice(TYPES_CHARTED).flatMap(([, layers]) => layers);
  const groups = [...types.slice(0, TYPES_CHARTED), ...(rest.length ? [["others", rest]] : [])];
  const rows = groups.map(([type, layers]) => [type, tally(layers.map(({ precision }) => precision))]);
  const longest = Math.max(...rows.map(([, counts]) => total(counts)));
  const row = ([type, counts]) => [
    h("span", type || NONE),
    h("div", stackedBar(counts, longest)),
    h("span.number", count(total(counts))),
  ];
  return h("div.bars", { role: "group", "aria-label": "Layers by type" }, rows.map(row));
}

// Returns the names of the ONNX nodes in a layer. TensorRT's Metadata is a list of "[ONNX Layer: name]" items, joined
// by control characters, and a name may itself contain brackets.
function nodesOf({ Metadata }) {
  const items = Metadata.split(/[\x1e\x1f]|(?<=\])(?=\[ONNX Layer: )/).filter(Boolean);
  return [...new Set(items.map((item) => item.match(/^\[ONNX Layer: (.*)\]$/s)?.[1] ?? item))];
}

function searchText({ layer, nodes }) {
  const tensors = [...layer.Inputs, ...layer.Outputs].map(({ Name }) => Name);
  return [layer.Name, layer.LayerType, layer.TacticName, ...nodes, ...tensors].join("\n");
}

function particulars({ layer, nodes }) {
  const { Name, LayerType, Metadata, Inputs, Constants = [], Outputs, TacticName, ...others } = layer;
  const line = (it) =>
    h("div", h("code", `${typeName(it.Datatype)} ${shape(it.Dimensions)}`), ` ${it.Name} `, h("span.muted", it.Format));
  const tensors = Object.entries({ Inputs, Constants, Outputs }).filter(([, list]) => list.length);
  return facts(
    ...tensors.map(([role, list]) => [role, list.map(line)]),
    nodes.length > 0 && ["Nodes", nodes.map((node) => h("div", node))],
    TacticName && ["Tactic", TacticName],
    ...Object.entries(others).map(([name, value]) => [name, plain(value)]),
  );
}

// Lists a layer's first few nodes by the last segment of their names, which is usually the operator. The layer's
// details show the full names.
function nodeList({ nodes }) {
  const more = nodes.length - NODES_SHOWN;
  const ends = nodes.slice(0, NODES_SHOWN).map((node) =>
    node
      .replace(/^.*\/(?=.)/s, "")
      .replace(/^.*_DequantizeLinear$/s, "DQ")
      .replace(/^.*_QuantizeLinear$/s, "Q"),
  );
  return h(
    "span.brief",
    { title: nodes.join("\n") },
    h("span", ends.join(", ")),
    more > 0 && h("span.muted", `+${more}`),
  );
}

function output({
  layer: {
    Outputs: [first, ...more],
  },
}) {
  return (
    first && [
      h("code", `${typeName(first.Datatype)} ${shape(first.Dimensions)}`),
      more.length > 0 && h("span.muted", ` +${more.length}`),
    ]
  );
}

const COLUMNS = [
  { title: "#", cell: ({ index }) => h("span.muted", index), kind: "number" },
  { title: "Layer", cell: (row) => disclosure(row.layer.Name, () => particulars(row)), kind: "name main" },
  { title: "Type", cell: ({ layer }) => layer.LayerType, kind: "wide-only" },
  { title: "Precision", cell: ({ precision }) => precisionTag(precision) },
  { title: "Output", cell: output, kind: "wide-only" },
  { title: "ONNX nodes", cell: nodeList, kind: "wide-only" },
];
