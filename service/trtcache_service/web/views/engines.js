// The home page, which shows cache statistics and a searchable list of engines.

import { getJson } from "../service/api.js";
import { repeat } from "../service/live.js";
import { fill, h } from "../ui/dom.js";
import { isActive } from "../ui/format.js";
import { failureBox } from "../ui/problem.js";
import { searchBox } from "../ui/table.js";
import { note, select } from "../ui/widgets.js";
import { engineTable } from "./engine_rows.js";
import { statTiles } from "./stats.js";

const PAGE_SIZE = 50;
const TYPING_PAUSE_MS = 200;
const STATUSES = ["ready", "building", "queued", "failed", "cancelled", "absent"];
const PRECISIONS = ["fp32", "fp16", "bf16", "int8", "fp8", "int4", "fp4"];

// The API's cursors lead only to older pages, so this remembers the cursor of each page's newer neighbour.
const newerCursors = new Map();

export async function enginesView({ signal, query }) {
  const tiles = h("div.tiles");
  const outlet = h("div.stack");
  const empty = h("div.stack");
  const rows = engineTable();
  const newer = h(
    "button",
    { type: "button", onclick: () => turn(newer, newerCursors.get(query.get("cursor"))) },
    "Newer",
  );
  const older = h("button", { type: "button", onclick: () => turn(older, listing.next) }, "Older");
  const pager = h("span.row.end", newer, older);
  let listing;
  let loading = new AbortController();

  async function load() {
    loading.abort(); // Abort the previous request, so that its late response cannot replace a newer one.
    loading = new AbortController();
    const paths = [
      `/engines?${new URLSearchParams({ limit: PAGE_SIZE, ...Object.fromEntries(query) })}`,
      "/stats",
      "/aliases",
    ];
    const either = AbortSignal.any([signal, loading.signal]);
    const [page, stats, aliases] = await Promise.all(paths.map((path) => getJson(path, either)));
    listing = page;
    if (page.next) newerCursors.set(page.next, query.get("cursor"));
    fill(outlet);
    fill(tiles, statTiles(stats));
    rows.update(page.items, aliases.items);
    fill(empty, page.items.length === 0 && (query.size ? note("No engine matches.") : firstSteps()));
    newer.ariaDisabled = query.has("cursor") ? null : "true";
    older.ariaDisabled = page.next ? null : "true";
    pager.hidden = !page.next && !query.has("cursor");
  }

  const showFailure = (error) => fill(outlet, failureBox(error));

  function change(name, value) {
    if (signal.aborted) return;
    query.delete("cursor");
    if (value) query.set(name, value);
    else query.delete(name);
    history.replaceState(null, "", query.size ? `#/?${query}` : "#/");
    load().catch(showFailure);
  }

  function turn(button, cursor) {
    if (!button.ariaDisabled) change("cursor", cursor);
  }

  await load();
  repeat(signal, () => (listing.items.some(isActive) ? 2 : 10), load, showFailure);
  return h(
    "div.page",
    h("h1.unseen", "Engines"),
    tiles,
    h("div.card", filters(query, change), outlet, h("div.row.choosing", rows.comparison, pager), rows.element, empty),
  );
}

function filters(query, change) {
  function text(name, label, placeholder) {
    let timer;
    const oninput = () => {
      clearTimeout(timer);
      timer = setTimeout(() => change(name, input.value.trim()), TYPING_PAUSE_MS);
    };
    const input = Object.assign(searchBox(label, oninput, placeholder), { name, value: query.get(name) ?? "" });
    return input;
  }

  function choice(name, label, values, textOf) {
    const choices = [["", `Any ${name}`], ...values.map((value) => [value, textOf(value)])];
    return select(
      { "aria-label": label, onchange: ({ target }) => change(name, target.value) },
      choices,
      query.get(name),
    );
  }

  return h(
    "div.row.filters",
    { role: "search" },
    text("q", "Search engines", "Search models, labels, keys and graph hashes"),
    choice("status", "Status", STATUSES, (value) => value),
    choice("precision", "Precision", PRECISIONS, (value) => value.toUpperCase()),
    text("target", "Target", "Target, as 8.9"),
    text("label", "Label", "Label, as team=vision"),
  );
}

function firstSteps() {
  return note(
    "There are no engines yet. ",
    h("a", { href: "#/build" }, "Build one"),
    ", or run ",
    h("code", "trtcache build"),
    ".",
  );
}
