// Shows an INT8 calibration table: each tensor's threshold, and the histogram from which it was chosen.

import { getJson } from "../service/api.js";
import { downloadButton } from "../service/download.js";
import { fill, h } from "../ui/dom.js";
import { count, counted, number } from "../ui/format.js";
import { failureBox } from "../ui/problem.js";
import { searchBox, searcher } from "../ui/table.js";
import { facts, later, note, section } from "../ui/widgets.js";
import { histogramChart } from "./histogram.js";

const MOST_LISTED = 500;
const NAME_WIDTH = 50;
const FORMS = [
  ["TensorRT table", "tensorrt", "cache"],
  ["JSON", "json", "json"],
  ["ONNX Runtime", "ort", "flatbuffers"],
];

export function calibrationSection({ calibration, links }, signal) {
  const outlet = h("div.stack");
  const path = `${links.calibration}/histograms`;
  const download = ([label, format, suffix]) =>
    downloadButton(label, `${links.calibration}?format=${format}`, `trt_calib_${calibration.key}.${suffix}`, outlet);
  return section(
    "Calibration",
    h("div.row", h("p", origin(calibration)), h("span.row.end", FORMS.map(download))),
    outlet,
    later(getJson(path, signal).then((first) => browser(path, first, calibration, signal))),
  );
}

function origin({ method, samples, tensors, table_entries: entries, cached }) {
  if (method === "qdq") return `${counted(tensors, "scale")} from the model's own Q/DQ nodes`;
  if (method === "supplied") return `${counted(tensors, "scale")} matched, of ${count(entries)} in the supplied table`;
  return `${counted(tensors, "tensor")} by ${method}, from ${counted(samples, "sample")}${cached ? "; the table was cached" : ""}`;
}

function browser(path, { tensors, histogram }, { method }, signal) {
  if (tensors.length === 0) return note("The table has no tensors.");
  const chart = h("div.stack");
  const list = h("select.tensors", {
    size: 12,
    "aria-label": "Thresholds and tensors",
    onchange: () => choose(tensors[list.value]),
  });
  const search = searchBox("Search tensors", () => listMatches());
  const rest = h("small");
  const matching = searcher(
    tensors.map((tensor, index) => ({ ...tensor, index })),
    ({ name }) => name,
  );
  let chosen = tensors.find(({ name }) => name === histogram?.tensor) ?? tensors[0];

  function listMatches() {
    const found = matching(search.value);
    const option = ({ name, threshold, index }) =>
      h("option", { value: index, title: name, selected: name === chosen.name }, line(name, threshold));
    fill(list, found.slice(0, MOST_LISTED).map(option));
    rest.textContent =
      found.length > MOST_LISTED ? `Search to reach the other ${count(found.length - MOST_LISTED)}.` : "";
  }

  async function choose(tensor) {
    chosen = tensor;
    const content = await getJson(`${path}?${new URLSearchParams({ tensor: tensor.name })}`, signal).then(
      (answer) => drawing(tensor, answer.histogram, method),
      failureBox,
    );
    // Ignore a late response if the user has since selected another tensor.
    if (chosen === tensor) fill(chart, content);
  }

  listMatches();
  fill(chart, drawing(chosen, histogram, method));
  return h("div.browser", h("div.stack", search, list, rest), chart);
}

// Formats one entry of the tensor list. A long name is cut at its start, because exported names differ at the end.
function line(name, threshold) {
  const end = name.length > NAME_WIDTH ? `…${name.slice(1 - NAME_WIDTH)}` : name;
  return `${number(threshold, 3).padEnd(7, "\u00a0")} ${end}`;
}

function drawing({ name, threshold }, histogram, method) {
  if (histogram) return [h("h3", name), histogramChart(histogram)];
  const why = ["qdq", "supplied", "native"].includes(method)
    ? "trtcache did not measure these scales"
    : "the statistics are no longer kept";
  return [
    h("h3", name),
    facts(["Threshold", number(threshold)], ["Scale", number(threshold && threshold / 127)]),
    note(`There is no histogram, as ${why}.`),
  ];
}
