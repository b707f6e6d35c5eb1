// The detail page of one engine, or of the job that is building it.

import { keysOf } from "../alias/engines.js";
import { accuracySection, keptFloatSection } from "../engine/accuracy.js";
import { actions, downloadsSection } from "../engine/actions.js";
import { calibrationSection } from "../engine/calibration.js";
import { progressSection } from "../engine/job.js";
import { layerContent } from "../engine/layers.js";
import { logView } from "../engine/log.js";
import { missSection } from "../engine/miss.js";
import { partsSection } from "../engine/parts.js";
import { sourceSection } from "../engine/source.js";
import { summarySection } from "../engine/summary.js";
import { tensorTable } from "../engine/tensors.js";
import { getJson } from "../service/api.js";
import { refusalNotes } from "../service/rights.js";
import { h } from "../ui/dom.js";
import { indented, isActive, isOnlyPart, modelName, shortKey } from "../ui/format.js";
import { problemBox } from "../ui/problem.js";
import { chips, disclosure, later, note, precisionBadge, section, statusBadge, warningsBox } from "../ui/widgets.js";

let posted = null;

// Opens the page of the engine that a build request returned. The response is kept, because only it says whether the
// request was a cache hit and has the request's own warnings.
export function showPosted(record) {
  posted = record;
  location.hash = `#/engines/${record.key}`;
}

export async function engineView(page, key) {
  const [record, aliases] = await Promise.all([
    getJson(`/engines/${key}`, page.signal),
    getJson("/aliases", page.signal),
  ]);
  const answer = posted?.key === record.key ? posted : null;
  if (!isActive(record)) posted = null;
  const info = record.links.info ? getJson(record.links.info, page.signal) : null;
  const outlet = h("div.stack");
  const isReady = record.status === "ready";
  const log = () => logView(record, page.signal);
  const names = aliases.items.filter((alias) => keysOf(alias).includes(record.key)).map(({ name }) => name);
  const buttons = actions(record, outlet, page);
  return h(
    "div.page",
    h(
      "div.row",
      h("h1", modelName(record)),
      precisionBadge(record),
      statusBadge({ status: record.status }),
      chips(record, names),
      buttons,
    ),
    refusalNotes(buttons),
    outlet,
    isOnlyPart(record) && partNote(record),
    answer?.cached &&
      h("p.box.good", { role: "status" }, "A hit: this engine was in the cache, and nothing was built."),
    record.error && problemBox(record.error),
    warningsBox([...new Set([...record.warnings, ...(answer?.warnings ?? [])])]),
    isActive(record) && progressSection(record, page),
    !isReady && record.links.log && section("Build log", log()),
    pairs(
      summarySection(record, info),
      sourceSection(record, page),
      tensorSection(record, info),
      record.accuracy && accuracySection(record),
      missSection(record),
      downloadsSection(record),
    ),
    record.parts && partsSection(record),
    isReady && !record.parts && section("Layers", info ? later(info.then(layerContent)) : noInfo(record)),
    record.calibration && calibrationSection(record, page.signal),
    keptFloatSection(record.accuracy),
    h(
      "div.card",
      isReady && record.links.log && disclosure("Build log", log),
      disclosure("All that the key covers", () => h("pre", indented(record.key_parts))),
    ),
  );
}

// Lays out the sections that are present in two columns.
function pairs(...sections) {
  const present = sections.filter(Boolean);
  return [0, 2, 4].map((first) => h("div.pair", present.slice(first, first + 2)));
}

function tensorSection(record, info) {
  const profiles = record.key_parts.options?.profiles ?? [];
  if (!info && profiles.length === 0) return null;
  const content = info ? later(info.then((it) => tensorTable(it["I/O Tensors"], profiles))) : tensorTable([], profiles);
  return section("Inputs and profiles", content);
}

function partNote({ part_of: models }) {
  const link = ({ key, name, index }, place) => [
    place > 0 && " and ",
    `part ${index} of `,
    h("a", { href: `#/engines/${key}` }, name ?? shortKey(key)),
  ];
  return h("p.box.warning", "This engine is only ", models.map(link), ". Alone, it does not give the model's outputs.");
}

function noInfo({ source }) {
  if (source?.imported) return note("It was imported without its layer info, and the service never opens an import.");
  return note(
    "This engine was built with inspector_serialize false, so its layers are at the end of the build log. ",
    "The same request with inspector_serialize true writes the info file, and builds nothing.",
  );
}
