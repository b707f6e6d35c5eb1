// Lists the engine parts and ONNX parts of a partitioned model in execution order.

import { downloadButton } from "../service/download.js";
import { h } from "../ui/dom.js";
import { counted, shape } from "../ui/format.js";
import { precisionTag } from "../ui/precisions.js";
import { longTable } from "../ui/table.js";
import { disclosure, keyLink, note, section } from "../ui/widgets.js";

export function partsSection({ parts, status }) {
  const outlet = h("div.stack");
  const model = ({ index, links }) => [
    links.blob && [downloadButton("Engine", links.blob, `part-${index}.engine`, outlet), " "],
    links.model && downloadButton("ONNX", links.model, `part-${index}.onnx`, outlet),
    links.model_data && [" ", downloadButton("Data", links.model_data, "model.onnx.data", outlet)],
  ];
  const columns = [
    { title: "#", cell: ({ index }) => index, kind: "number" },
    { title: "Runs in", cell: runner },
    { title: "Nodes", cell: nodes, kind: "name" },
    { title: "Takes", cell: ({ inputs }) => inputs.map(tensor), kind: "name" },
    { title: "Gives", cell: ({ outputs }) => outputs.map(tensor), kind: "name" },
    { title: h("span.unseen", "Download"), cell: model, kind: "number" },
  ];
  const text = (part) => [...part.nodes, ...[...part.inputs, ...part.outputs].map(({ name }) => name)].join("\n");
  return section(
    "Parts",
    note("Run in this order, they give the model's outputs. Each engine has a page of its own."),
    status === "absent" && h("p.box.warning", "The engine of a part is gone. The same request builds it again."),
    longTable("Parts", columns, parts, { text }),
    outlet,
  );
}

function runner({ kind, key, precision }) {
  return kind === "engine"
    ? h("span.row", "TensorRT", key && keyLink(key), precision && precisionTag(precision.toUpperCase()))
    : "ONNX";
}

function nodes(part) {
  const fault = ({ operator, node, reason }) => h("div", h("b", operator), ` ${node}: `, h("span.muted", reason));
  return [disclosure(counted(part.node_count, "node"), () => h("pre", part.nodes.join("\n"))), part.reasons.map(fault)];
}

function tensor({ name, dtype, shape: dimensions }) {
  return h("div", `${name} `, h("code.muted", `${dtype} ${shape(dimensions)}`));
}
