// The page that compares two engines side by side.

import { differenceTable } from "../engine/miss.js";
import { outputsSection } from "../engine/outputs.js";
import { getJson } from "../service/api.js";
import { h } from "../ui/dom.js";
import {
  NONE,
  bytes,
  cosine,
  counted,
  duration,
  hardware,
  library,
  modelName,
  percent,
  precisionOf,
  shape,
  shortKey,
} from "../ui/format.js";
import { legendEntry, ordered, precisionTag, stackedBar, total, typeName } from "../ui/precisions.js";
import { longTable } from "../ui/table.js";
import { later, note, section, select } from "../ui/widgets.js";

const FACTS = {
  Status: (it) => it.status,
  Precision: precisionOf,
  "Loads in": ({ target }) => `${library(target)} on ${target.platform}`,
  GPUs: hardware,
  Graph: (it) => shortKey(it.graph_hash),
  Profiles: (it) => (it.key_parts.options?.profiles ?? []).map(profileText).join("\n") || NONE,
  Size: ({ engine, parts }) => (parts ? counted(parts.length, "part") : bytes(engine?.size)),
  "Build time": (it) => duration(it.build_seconds),
  Calibration: ({ calibration: it }) =>
    it ? it.method + (it.samples ? `, ${counted(it.samples, "sample")}` : "") : NONE,
  Cosine: ({ accuracy }) => cosine(accuracy?.cosine),
  "Top-1 agreement": ({ accuracy }) => percent(accuracy?.top1_agreement),
  "Left in float": ({ accuracy }) => (accuracy ? counted(accuracy.kept_float.length, "node") : NONE),
};

export async function compareView(page, ...keys) {
  const { signal } = page;
  const records = await Promise.all(keys.map((key) => getJson(`/engines/${key}`, signal)));
  const areReady = records.every(({ status }) => status === "ready");
  return h(
    "div.page",
    h("div.row", h("h1", "Two engines"), h("a.button.end", { href: `#/compare/${keys[1]}/${keys[0]}` }, "Swap")),
    h("div.card", factTable(records)),
    areReady && outputsSection(records, page),
    areReady
      ? later(getJson(`/engines/${keys[0]}/diff/${keys[1]}`, signal).then(diffSections))
      : note("Keys and layers can be compared once both engines are ready."),
  );
}

function factTable(records) {
  const [a, b] = records;
  const head = (record, index) =>
    h(
      "th",
      { scope: "col" },
      `${"AB"[index]} · `,
      h("a", { href: `#/engines/${record.key}` }, `${modelName(record)} `, h("span.key", shortKey(record.key))),
    );
  const ratio = a.engine && b.engine && h("span.muted", ` · ${percent(b.engine.size / a.engine.size)} of A`);
  const row = ([title, read]) => {
    const [left, right] = records.map(read);
    if (left === NONE && right === NONE) return null;
    const differs = left !== right;
    const name = h("th", { scope: "row" }, title, differs && h("span.unseen", " (differs)"));
    return h(
      "tr",
      { class: differs && "differs" },
      name,
      h("td", left),
      h("td", right, title === "Size" && differs && ratio),
    );
  };
  const heads = h("thead", h("tr", h("td"), records.map(head)));
  return h("table.sides", { "aria-label": "Side by side" }, heads, h("tbody", Object.entries(FACTS).map(row)));
}

function profileText(profile) {
  const range = ({ min, opt, max }) =>
    String(min) === String(max) ? shape(min) : [min, opt, max].map(shape).join(" / ");
  return Object.entries(profile)
    .map(([name, it]) => `${name} ${range(it)}`)
    .join(", ");
}

function diffSections(diff) {
  const sides = diff.layers_by_precision.map((counts) =>
    ordered(Object.entries(counts).map(([type, many]) => [typeName(type), many])),
  );
  const longest = Math.max(...sides.map(total));
  const chart = (counts, index) => [
    h(
      "ul.legend",
      h("li", h("b", "AB"[index]), ` · ${counted(total(counts), "layer")}`),
      counts.map((pair) => h("li", legendEntry(pair, total(counts)))),
    ),
    stackedBar(counts, longest),
  ];
  return [
    h(
      "div.pair",
      section("What differs in the key", differenceTable(diff.differences, "A", "B") || note("Nothing.")),
      section("Layers by precision", sides.map(chart)),
    ),
    section("Layers that differ", diff.layers.length ? layerTable(diff.layers) : note("None.")),
  ];
}

function layerTable(layers) {
  const precision = (type) => (type === null ? h("span.muted", "absent") : precisionTag(typeName(type)));
  const columns = [
    { title: "Name", cell: ({ name }) => name, kind: "name" },
    { title: "In A", cell: ({ was }) => precision(was) },
    { title: "In B", cell: ({ now }) => precision(now) },
  ];
  const text = ({ name, was, now }) =>
    [name, ...[was, now].map((type) => (type === null ? "absent" : typeName(type)))].join(" ");
  const sideOf = ({ was, now }) => (was === null ? "b" : now === null ? "a" : "both");
  const onchange = () => table.narrow((layer) => ["", sideOf(layer)].includes(side.value));
  const choices = [
    ["", "All"],
    ["both", "In both"],
    ["a", "Only in A"],
    ["b", "Only in B"],
  ];
  const side = select({ "aria-label": "Which engine has them", onchange }, choices);
  const table = longTable("Layers that differ", columns, layers, { text, controls: side });
  return table;
}
