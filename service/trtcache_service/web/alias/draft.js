// The list of the engines that an alias is to have, where the user keeps, drops and adds engines and names members.

import { getJson } from "../service/api.js";
import { fill, h } from "../ui/dom.js";
import { count, isOnlyPart, modelName, shortKey } from "../ui/format.js";
import { failureBox } from "../ui/problem.js";
import { searchBox } from "../ui/table.js";
import { action, note } from "../ui/widgets.js";
import { engineLine, entriesOf } from "./engines.js";
import { previewOf } from "./preview.js";

const MOST_FOUND = 8;
const TYPING_PAUSE_MS = 200;

// An entry is {member, engine, isKept, isNew}, where `isNew` means that the alias does not have the engine now.
export function draftEditor(signal, onChange) {
  const list = h("div.stack", { role: "group", "aria-label": "Engines of the new revision" });
  const memberNames = h("datalist", { id: "member-names" });
  let alias = { engines: [] };
  let entries = [];
  let round = 0; // A late answer is ignored if another round of `dropReplaced` has begun.

  // Starts again from an alias's present engines. The engines that the user has added stay.
  async function reset(loaded) {
    alias = loaded;
    const present = entriesOf(alias).map((entry) => ({ ...entry, isKept: true, isNew: false }));
    const added = entries.filter(({ wasAdded }) => wasAdded);
    entries = present;
    for (const { engine, member, isTyped } of added) insert(engine, isTyped ? member : undefined);
    fill(
      memberNames,
      Object.keys(alias.members ?? {}).map((value) => h("option", { value })),
    );
    draw();
    await dropReplaced();
  }

  // A new engine goes to the member that has an engine of the same model name, if the user has named no member.
  function insert(engine, member) {
    const same = entries.find((entry) => entry.engine.key === engine.key);
    if (same) return Object.assign(same, { isKept: true, wasAdded: true });
    const likely = entries.find((entry) => entry.engine.name === engine.name)?.member ?? "";
    const isTyped = member !== undefined;
    entries.push({ member: member ?? likely, engine, isKept: true, isNew: true, wasAdded: true, isTyped });
  }

  async function add(record) {
    insert({ ...record, name: modelName(record) });
    draw();
    await dropReplaced();
  }

  // Drops each present engine whose nodes could all load a new engine. Otherwise a narrower old engine would go on
  // winning over a new one. The user's own ticks are left alone.
  async function dropReplaced() {
    const own = ++round;
    onChange({ isSettled: false });
    const added = entries.filter(({ isNew, isKept }) => isNew && isKept);
    // The preview of the whole draft reports any error that this request meets.
    const alone = added.length && alias.revision ? await previewOf(alias, added, signal).catch(() => null) : null;
    if (own !== round) return;
    for (const entry of entries.filter(({ isNew, isChosen }) => !isNew && !isChosen)) {
      const served = (alone?.nodes ?? []).filter(({ before }) => before?.key === entry.engine.key);
      const isRelevant = added.some(({ member }) => member === entry.member);
      entry.isKept = !(alone && isRelevant && served.every(({ after }) => after));
      entry.box.checked = entry.isKept;
    }
    onChange({ isSettled: true });
  }

  function row(entry) {
    const short = shortKey(entry.engine.key);
    const tick = () => {
      Object.assign(entry, { isKept: entry.box.checked, isChosen: true });
      dropReplaced();
    };
    const rename = ({ target }) => {
      Object.assign(entry, { member: target.value.trim().toLowerCase(), isTyped: true });
      dropReplaced();
    };
    entry.box = h("input", {
      type: "checkbox",
      checked: entry.isKept,
      "aria-label": `Include ${short}`,
      onchange: tick,
    });
    const member = h("input", {
      value: entry.member,
      list: "member-names",
      placeholder: "Member, if any",
      "aria-label": `Member of ${short}`,
      spellcheck: "false",
      autocapitalize: "none",
      oninput: rename,
    });
    const [ticked, unticked] = entry.isNew ? ["will be added", "left out"] : ["stays", "will be removed"];
    const state = [h("span.chip.if-ticked", ticked), h("span.chip.caution.if-unticked", unticked)];
    return h("div.entry", entry.box, engineLine(entry.engine, null, state), member);
  }

  function draw() {
    fill(list, entries.length ? entries.map(row) : note("It has no engines yet. Search for one below."));
  }

  draw();
  const element = [list, memberNames, engineFinder(signal, add)];
  return { element, reset, add, kept: () => entries.filter(({ isKept }) => isKept) };
}

function engineFinder(signal, onChoice) {
  const found = h("div.stack", { role: "group", "aria-label": "Engines found" });
  let timer;

  async function search() {
    const words = box.value.trim();
    const query = new URLSearchParams({ q: words, status: "ready", limit: MOST_FOUND });
    const page = words && (await getJson(`/engines?${query}`, signal));
    if (words !== box.value.trim()) return;
    if (!page) return fill(found);
    const usable = page.items.filter((record) => !isOnlyPart(record) && record.engine?.kept !== false);
    const more = page.total - page.items.length;
    fill(
      found,
      usable.map(row),
      more > 0
        ? note(`More words would narrow the other ${count(more)}.`)
        : !usable.length && note("No built engine matches."),
    );
  }

  function row(record) {
    const button = action("Add", found, () => {
      box.value = "";
      box.focus();
      return onChoice(record);
    });
    button.ariaLabel = `Add ${shortKey(record.key)}`;
    return h("div.found", button, engineLine({ ...record, name: modelName(record) }));
  }

  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => search().catch((error) => fill(found, failureBox(error))), TYPING_PAUSE_MS);
  };
  const box = searchBox("Add an engine", oninput, "Add an engine: search by name, precision or key");
  return [h("div.row.finder", box), found];
}
