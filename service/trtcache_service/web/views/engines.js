// The home page, which shows cache statistics and a searchable list of engines.

import { getJson } from "../service/api.js";
import { repeat } from "../service/live.js";
import { fill, h } from "../ui/dom.js";
import { counted, isActive } from "../ui/format.js";
import { PRECISIONS } from "../ui/precisions.js";
import { failureBox } from "../ui/problem.js";
import { searchBox } from "../ui/table.js";
import { note, select } from "../ui/widgets.js";
import { engineTable } from "./engine_rows.js";
import { statTiles } from "./stats.js";

const PAGE_SIZE = 50;
const TYPING_PAUSE_MS = 200;
const STATUSES = ["ready", "building", "queued", "failed", "cancelled", "absent"];

// The API's cursors lead only to older pages, so the cursors of the newer pages are kept in the browser's history,
// where they survive a reload. The first page has the cursor null.
const newerCursors = () => history.state?.newerCursors ?? [];

export async function enginesView({ signal, query }) {
  const tiles = h("div.tiles");
  const outlet = h("div.stack");
  const empty = h("div.stack");
  const rows = engineTable();
  const toNewer = () => turn(newer, newerCursors().at(-1), newerCursors().slice(0, -1));
  const toOlder = () => turn(older, listing.next, [...newerCursors(), query.get("cursor")]);
  const newer = h("button", { type: "button", onclick: toNewer }, "Newer");
  const older = h("button", { type: "button", onclick: toOlder }, "Older");
  const pager = h("span.row", newer, older);
  const total = h("span.muted", { role: "status", "aria-label": "Count" });
  let listing;
  let loading = new AbortController();

  async function load() {
    loading.abort(); // Abort the previous request, so that its late response cannot replace a newer one.
    loading = new AbortController();
    const paths = [`/engines?${new URLSearchParams({ limit: PAGE_SIZE, ...Object.fromEntries(query) })}`, "/stats"];
    const either = AbortSignal.any([signal, loading.signal]);
    const [page, stats] = await Promise.all(paths.map((path) => getJson(path, either)));
    await rows.untickDeleted(page.items, either);
    listing = page;
    fill(outlet);
    fill(tiles, statTiles(stats));
    rows.update(page.items);
    const text = counted(page.total, "engine");
    if (total.textContent !== text) total.textContent = text; // A screen reader would repeat it at each refresh.
    // A link from someone else has a cursor, but not the cursors before it.
    newer.textContent = query.has("cursor") && newerCursors().length === 0 ? "Newest" : "Newer";
    fill(empty, page.items.length === 0 && (query.size ? note("No engine matches.") : firstSteps()));
    newer.ariaDisabled = query.has("cursor") ? null : "true";
    older.ariaDisabled = page.next ? null : "true";
    pager.hidden = !page.next && !query.has("cursor");
  }

  const showFailure = (error) => fill(outlet, failureBox(error));

  function change(name, value, cursors = []) {
    if (signal.aborted) return;
    query.delete("cursor");
    if (value) query.set(name, value);
    else query.delete(name);
    history.replaceState({ newerCursors: cursors }, "", query.size ? `#/?${query}` : "#/");
    load().catch(showFailure);
  }

  function turn(button, cursor, cursors) {
    if (button.ariaDisabled) return;
    newer.ariaDisabled = older.ariaDisabled = "true"; // A second press would use the cursors of the page before.
    change("cursor", cursor, cursors);
  }

  await load();
  repeat(signal, () => (listing.items.some(isActive) ? 2 : 10), load, showFailure);
  return h(
    "div.page",
    h("h1.unseen", "Engines"),
    tiles,
    h(
      "div.card",
      filters(query, change),
      outlet,
      h("div.row.choosing", rows.comparison, h("span.row.end", total, pager)),
      rows.element,
      empty,
    ),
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

  const onchange = ({ target }) => change("pinned", target.checked && "true");
  const pinned = h("input", { type: "checkbox", checked: query.get("pinned") === "true", onchange });
  return h(
    "div.row.filters",
    { role: "search" },
    text("q", "Search engines", "Search names, precisions, aliases, labels and keys"),
    choice("status", "Status", STATUSES, (value) => value),
    choice("precision", "Precision", PRECISIONS, (value) => value.toUpperCase()),
    text("target", "Loads on", "Loads on, as 8.9"),
    text("label", "Label", "Label, as team=vision"),
    h("label.row.tight", pinned, "Pinned"),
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
