// Shows where an engine came from: its files, who built it, and whether it is signed.

import { refusalNotes } from "../service/rights.js";
import { h } from "../ui/dom.js";
import { counted, shortKey } from "../ui/format.js";
import { disclosure, facts, section } from "../ui/widgets.js";
import { signButton, signedMark, unsignedMark } from "./signature.js";

const FILES = {
  calibration_data: "Calibration data",
  validation_data: "Validation data",
  calibration_table: "Calibration table",
  reference_model: "Reference model",
};

export function sourceSection(record, page) {
  const { key, source, built_by: builder, links } = record;
  if (record.status !== "ready") return null;
  const outlet = h("div.stack");
  const signature = links.attestation
    ? signedMark(links.attestation, key, outlet)
    : unsignedMark(signButton(`the engine ${shortKey(key)}`, links.self, null, outlet, page));
  const list = facts(
    ...(source ? files(source) : []),
    builder && [
      source?.imported ? "Imported by" : "Built by",
      [builder.actor ?? "a request without a token", h("span.muted", ` · trtcache ${builder.trtcache}`)],
    ],
    ["Files", whyNoRebuild(record) ?? "Kept, so it can be rebuilt, compared and promoted."],
    ["Signature", signature],
  );
  return section("Source", list, refusalNotes(list), outlet);
}

// Returns why an engine cannot be rebuilt or compared on data, or null if it can.
export function whyNoRebuild({ source }) {
  const remedy = "Pin it or give it an alias, and send its files from the build form again; that builds nothing.";
  if (!source) return `No source is recorded. ${remedy}`;
  if (source.imported) return "It was built elsewhere, so the cache does not have its model.";
  return source.kept ? null : `The cache no longer has its files. ${remedy}`;
}

function files(source) {
  const weights = Object.entries(source.external_data);
  const listed = () =>
    h(
      "div",
      weights.map(([name, digest]) => h("div", file(name, digest))),
    );
  return [
    (source.name || source.model) && [
      source.imported && !source.model ? "File" : "Model",
      file(source.name, source.model),
    ],
    weights.length > 0 && ["External data", disclosure(counted(weights.length, "file"), listed)],
    ...Object.entries(FILES).map(
      ([part, title]) => source[part] && [title, file(source.file_names[part], source[part])],
    ),
  ];
}

function file(name, digest) {
  return [name && `${name} `, digest && h("code.muted", { title: digest }, digest.slice(0, "sha256:".length + 12))];
}
