// The table of engines. It is updated row by row, so that keyboard focus and selected text survive a refresh.

import { getJson } from "../service/api.js";
import { fill, h } from "../ui/dom.js";
import { NONE, bytes, cosine, counted, duration, hardware, library, modelName, shortKey } from "../ui/format.js";
import { frame, tableRow } from "../ui/table.js";
import { chips, precisionBadge, statusBadge, time } from "../ui/widgets.js";

const USUAL_PLATFORM = "linux-x86_64"; // A row names its platform only if it is another.
const chosen = new Set(); // The keys selected for comparison. They are kept when the page or the filter changes.

export function engineTable() {
  const body = h("tbody");
  const comparison = h("div.row", { role: "status" });
  const columns = [
    { title: h("span.unseen", "Compare"), cell: checkbox, kind: "check" },
    { title: "Model", cell: name, kind: "name" },
    { title: "Status", cell: statusBadge },
    { title: "Precision", cell: precisionBadge },
    { title: "Target", cell: target, kind: "wide-only" },
    { title: "Size", cell: size, kind: "number wide-only" },
    { title: "Cosine", cell: (record) => accuracy(record.accuracy), kind: "number wide-only" },
    {
      title: "Build",
      cell: (record) => duration(record.source?.imported ? null : record.build_seconds),
      kind: "number wide-only",
    },
    { title: "Created", cell: (record) => time(record.created_at), kind: "number wide-only" },
  ];
  let drawn = new Map(); // The rendered rows, keyed by the JSON of their data.

  function checkbox({ key }) {
    const onchange = ({ target: box }) => {
      if (box.checked) chosen.add(key);
      else chosen.delete(key);
      if (chosen.size > 2) chosen.delete([...chosen][0]);
      showChoice();
    };
    return h("input", { type: "checkbox", value: key, "aria-label": `Compare ${shortKey(key)}`, onchange });
  }

  function showChoice() {
    for (const box of body.querySelectorAll("input")) box.checked = chosen.has(box.value);
    const keys = [...chosen];
    const clear = () => {
      chosen.clear();
      showChoice();
    };
    fill(
      comparison,
      keys.length === 2
        ? h("a.button.primary", { href: `#/compare/${keys.join("/")}` }, `Compare ${keys.map(shortKey).join(" with ")}`)
        : h("span.muted", keys.length ? `Tick another to compare with ${shortKey(keys[0])}` : "Tick two to compare"),
      keys.length > 0 && h("button", { type: "button", onclick: clear }, "Clear"),
    );
  }

  // A ticked engine that is not on this page may be on another, or may have been deleted.
  async function untickDeleted(records, signal) {
    for (const key of [...chosen].filter((it) => records.every((record) => record.key !== it))) {
      const { items } = await getJson(`/engines?q=${key}&count=false`, signal);
      if (items.every((record) => record.key !== key) && chosen.delete(key)) showChoice();
    }
  }

  function update(records) {
    const focused = document.activeElement;
    const before = drawn;
    drawn = new Map();
    for (const record of records) {
      const state = JSON.stringify(record);
      drawn.set(state, before.get(state) ?? tableRow(columns, record));
    }
    const hadFocus = body.contains(focused);
    for (const [state, row] of before) if (!drawn.has(state)) row.remove();
    [...drawn.values()].forEach(
      (row, index) => row === body.rows[index] || body.insertBefore(row, body.rows[index] ?? null),
    );
    if (hadFocus && !focused.isConnected) {
      const identity = (control) => control.href ?? control.value;
      [...body.querySelectorAll("a, input")].find((it) => identity(it) === identity(focused))?.focus();
    }
    for (const box of body.querySelectorAll("input")) box.checked = chosen.has(box.value);
  }

  showChoice();
  return { element: frame("Engines", columns, body), comparison, update, untickDeleted };
}

function name(record) {
  return h(
    "div.row.tight",
    h("a", { href: `#/engines/${record.key}` }, h("b", modelName(record)), " ", h("span.key", shortKey(record.key))),
    chips(record),
  );
}

function target(record) {
  const { platform } = record.target;
  const where = [hardware(record), platform !== USUAL_PLATFORM && platform].filter(Boolean).join(" · ");
  return h("span", { title: platform }, library(record.target), h("span.muted", ` · ${where}`));
}

function size({ engine, parts }) {
  if (parts) return counted(parts.length, "part");
  return engine?.kept === false ? h("span.muted", "not kept") : bytes(engine?.size);
}

function accuracy(it) {
  if (it?.cosine == null) return NONE;
  return it.met === false ? h("span.bad", `${cosine(it.cosine)} missed`) : cosine(it.cosine);
}
