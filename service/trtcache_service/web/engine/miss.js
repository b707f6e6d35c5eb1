// Shows why a request missed the cache.

import { h } from "../ui/dom.js";
import { plain } from "../ui/format.js";
import { longTable } from "../ui/table.js";
import { keyLink, section } from "../ui/widgets.js";

export function missSection({ key, miss, status, parts }) {
  if (!miss) return null;
  const compare = status === "ready" && h("a", { href: `#/compare/${miss.nearest}/${key}` }, "Compare side by side");
  return section(
    status === "absent" && !parts ? "Why it would miss" : "Why it missed",
    h("p.detail", miss.summary),
    differenceTable(miss.differences, "Nearest", "This"),
    miss.nearest && h("p.row", h("span", "The nearest engine: ", keyLink(miss.nearest)), compare),
  );
}

export function differenceTable(differences, wasTitle, nowTitle) {
  const columns = [
    { title: "What", cell: ({ what }) => what },
    { title: wasTitle, cell: ({ was }) => value(was), kind: "name" },
    { title: nowTitle, cell: ({ now }) => value(now), kind: "name" },
  ];
  return differences.length > 0 && longTable("Differences", columns, differences, { text: JSON.stringify });
}

// Renders a value, with any digest in it shortened to 12 characters.
function value(given) {
  const text = plain(given);
  return h("code", { title: text }, text.replace(/\b([0-9a-f]{12})[0-9a-f]{52}\b/g, "$1…"));
}
