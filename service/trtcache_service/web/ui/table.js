// Renders tables. A column is {title, cell(row), kind}, where `kind` is a CSS class such as "number" or "wide-only".

import { fill, h } from "./dom.js";
import { count } from "./format.js";

export function table(label, columns, rows) {
  return frame(
    label,
    columns,
    h(
      "tbody",
      rows.map((row) => tableRow(columns, row)),
    ),
  );
}

// Returns a table whose rows become blocks on a narrow screen, with the column's title before each cell.
export function foldingTable(label, columns, rows) {
  const box = table(label, columns, rows);
  box.classList.add("folding");
  for (const cell of box.querySelectorAll("tbody > tr > td")) {
    const { title } = columns[cell.cellIndex];
    if (typeof title === "string") cell.dataset.title = title;
  }
  return box;
}

export function frame(label, columns, body) {
  const heads = columns.map(({ title, kind }) => h("th", { scope: "col", class: kind }, title));
  const box = h("div.scroll", h("table", { "aria-label": label }, h("thead", h("tr", heads)), body));
  // A table that overflows its container must be focusable, so that it can be scrolled by keyboard.
  const adapt = () =>
    box.scrollWidth > box.clientWidth ? box.setAttribute("tabindex", 0) : box.removeAttribute("tabindex");
  new ResizeObserver(adapt).observe(box);
  return box;
}

export function tableRow(columns, row) {
  return h(
    "tr",
    columns.map(({ cell, kind }) => h("td", { class: kind }, cell(row))),
  );
}

// Returns a paginated, searchable table. `text(row)` gives the text to search in. `controls` are extra elements, which
// can filter the rows further by calling the result's `narrow(test)`.
export function longTable(label, columns, rows, { text, controls, pageSize = 15 }) {
  const body = h("tbody");
  const position = h("span.muted", { role: "status" });
  const search = searchBox(`Search ${label.toLowerCase()}`, () => filter());
  const previous = h("button", { type: "button", onclick: () => draw(start - pageSize) }, "Previous");
  const next = h("button", { type: "button", onclick: () => draw(start + pageSize) }, "Next");
  const matching = searcher(rows, text);
  let [found, start, test] = [rows, 0, () => true];

  function filter() {
    found = matching(search.value).filter(test);
    draw(0);
  }

  function draw(first) {
    if (first < 0 || (first > 0 && first >= found.length)) return;
    start = first;
    const end = Math.min(start + pageSize, found.length);
    fill(
      body,
      found.slice(start, end).map((row) => tableRow(columns, row)),
    );
    position.textContent = end ? `${count(start + 1)}–${count(end)} of ${count(found.length)}` : "Nothing matches";
    previous.ariaDisabled = start === 0 ? "true" : null;
    next.ariaDisabled = end === found.length ? "true" : null;
  }

  draw(0);
  const pager = h("span.row.end", position, rows.length > pageSize && [previous, next]);
  const tools = (controls || rows.length > pageSize) && h("div.row", search, controls, pager);
  const narrow = (newTest) => {
    test = newTest;
    filter();
  };
  return Object.assign(h("div.stack", tools, frame(label, columns, body)), { narrow });
}

export function searchBox(label, oninput, placeholder = label) {
  return h("input", { type: "search", "aria-label": label, placeholder, spellcheck: "false", oninput });
}

// Returns a search function, which gives the rows that contain every word of a query, ignoring case.
export function searcher(rows, text) {
  let texts;
  return (query) => {
    texts ??= rows.map((row) => text(row).toLowerCase());
    const words = query.toLowerCase().split(/\s+/);
    return rows.filter((_, index) => words.every((word) => texts[index].includes(word)));
  };
}
