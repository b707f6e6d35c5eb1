// The tiles that show how much build time the cache has saved and how full it is.

import { h } from "../ui/dom.js";
import { bytes, count, counted, duration, percent } from "../ui/format.js";

const KINDS = { blobs: "uploads", calibration: "tables" };

export function statTiles(stats) {
  const kinds = Object.entries(stats.stored).filter(([, use]) => use.bytes > 0);
  const largest = kinds.sort(([, a], [, b]) => b.bytes - a.bytes);
  const uses = largest.map(([kind, use]) => `${KINDS[kind] ?? kind} ${bytes(use.bytes)}`);
  return [
    tile("Hit rate", percent(stats.hit_rate), [counted(stats.hits, "hit"), counted(stats.misses, "miss", "misses")], {
      share: stats.hit_rate ?? 0,
    }),
    tile("Time saved", duration(stats.seconds_saved), [
      `${counted(stats.builds, "build")} took ${duration(stats.build_seconds)}`,
      stats.failures > 0 && `${count(stats.failures)} failed`,
    ]),
    tile("Disk use", bytes(stats.size), uses, { share: stats.size / stats.max_size, of: bytes(stats.max_size) }),
    tile("Engines", count(stats.stored.engines.count), [
      `${count(stats.building)} building`,
      `${count(stats.queued)} queued`,
      `${count(stats.pinned)} pinned`,
      `${count(stats.evictions)} evicted`,
    ]),
  ];
}

function tile(title, value, details, { share, of } = {}) {
  return h(
    "section.card.tile",
    { "aria-label": title },
    h("h2", title),
    h("p", h("strong", value), of && [" ", h("span.muted", `of ${of}`)]),
    share !== undefined && h("div.gauge", h("span", { style: { width: `${Math.min(share, 1) * 100}%` } })),
    h(
      "small",
      details.filter(Boolean).map((text, index) => [index > 0 && " · ", h("span", text)]),
    ),
  );
}
