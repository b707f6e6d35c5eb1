// Shows what each kind of node gets from an alias before a move and after it.

import { sendJson } from "../service/api.js";
import { Problem } from "../service/problem.js";
import { h } from "../ui/dom.js";
import { library, sm } from "../ui/format.js";
import { foldingTable } from "../ui/table.js";
import { warningsBox } from "../ui/widgets.js";
import { bodyOf, engineName, isDeleted } from "./engines.js";

export const aliasPath = (name) => `/aliases/${encodeURIComponent(name)}`;

// Returns the number of the revision that nodes get from an alias, or null if the alias is new or deleted.
export const liveRevision = (alias) => (alias.revision && !isDeleted(alias) ? alias.revision : null);

// Asks what would happen if the alias had these entries. It fails as a move would if the alias has moved since.
export async function previewOf(alias, entries, signal) {
  const preview = await sendJson("POST", `${aliasPath(alias.name)}/preview`, bodyOf(entries), { signal });
  if (preview.revision === liveRevision(alias)) return preview;
  throw new Problem({ code: "precondition_failed", detail: `The alias ${alias.name} has moved.` });
}

export const isUnchanged = ({ before, after }) => before?.key === after?.key;

export function previewContent({ nodes, warnings }) {
  const afterwards = (row) =>
    isUnchanged(row) ? h("span.muted", "The same") : row.after ? engineName(row.after) : h("b.bad", "No engine");
  const columns = [
    { title: "Nodes", cell: nodeKind, kind: "name" },
    {
      title: "Before",
      cell: ({ before }) => (before ? engineName(before) : h("span.muted", "No engine")),
      kind: "name",
    },
    { title: "After", cell: afterwards, kind: "name" },
  ];
  const losing = nodes.some(({ before, after }) => before && !after) && ["Some nodes will no longer get an engine."];
  return [foldingTable("Before and after", columns, nodes), warningsBox([...(losing || []), ...warnings])];
}

function nodeKind(row) {
  const gpus = [row.gpu, row.compute_capability.map(sm).join(" ")].filter(Boolean).join(", ");
  const software = h("span.muted", `${library(row)} · ${row.platform}`);
  return h("span.row.tight", row.member && h("span.chip.mark", row.member), h("span", gpus), software);
}
