// Small components that several views share.

import { fill, h } from "./dom.js";
import { aliasLink, isOnlyPart, moment, percent, precisionOf, shortKey } from "./format.js";
import { failureBox } from "./problem.js";
import { withFieldNames } from "./wording.js";

const LONGEST_WARNING = 240;

export function section(title, ...content) {
  return h("section.card", { "aria-label": title }, h("h2", title), content);
}

export const note = (...content) => h("p.muted", content);
export const field = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));
export const keyLink = (key) => h("a.key", { href: `#/engines/${key}`, title: key }, shortKey(key));
export const listLink = (filters) => `#/?${new URLSearchParams(filters)}`;
export const time = (text) => h("time", { datetime: text, title: text }, moment(text));

// Renders [name, value] pairs as a definition list, and skips pairs that are missing or have no value.
export function facts(...pairs) {
  const present = pairs.filter((pair) => pair && pair[1] != null && pair[1] !== false);
  return h(
    "dl.facts",
    present.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

// Returns a <select> element. `choices` are [value, text] pairs.
export function select(attributes, choices, chosen = "") {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("select", attributes, choices.map(option));
}

export function statusBadge({ status, progress, queue_position: place }) {
  const text = progress ? `${progress.step} ${percent(Math.floor(progress.fraction * 100) / 100)}` : status;
  return h("span.status", { "data-status": status }, text, place && `, place ${place}`);
}

export function precisionBadge(record) {
  return h("span.precision", { "data-precision": record.precision.toUpperCase() }, precisionOf(record));
}

// Renders what is special about an engine, the names of its aliases, and its labels. A label links to the engines that
// have it too. The label `model` is skipped if it serves as the engine's name.
export function chips(record, aliases = record.aliases ?? []) {
  const partOf = ({ key, name }) =>
    h(
      "a.chip.caution",
      { href: `#/engines/${key}` },
      `${isOnlyPart(record) ? "" : "also "}part of ${name ?? shortKey(key)}`,
    );
  const labels = Object.entries(record.labels)
    .filter(([name, value]) => name !== "model" || value !== record.name)
    .map(([name, value]) => `${name}=${value}`);
  return [
    record.part_of?.map(partOf),
    record.source?.imported && h("span.chip.caution", { title: "It was built elsewhere" }, "imported"),
    record.pinned && h("span.chip.mark", "pinned"),
    aliases.map((name) => h("a.chip.mark", { href: aliasLink(name), title: `Alias ${name}` }, name)),
    labels.map((label) => h("a.chip", { href: listLink({ label }), title: label }, label)),
  ];
}

// Renders warnings. A long warning usually ends in a list of names, so it is collapsed from its first colon on.
export function warningsBox(warnings = []) {
  function item(text) {
    const lead = text.length > LONGEST_WARNING && text.match(/^.{20,200}?(?=: )|^.{160}/s)[0];
    return h("li", lead ? disclosure(`${lead}…`, () => h("p.muted", withFieldNames(text))) : withFieldNames(text));
  }
  return warnings.length > 0 && h("ul.box.warning", { "aria-label": "Warnings" }, warnings.map(item));
}

// Returns a placeholder that is filled with the promise's result, or with its error.
export function later(promise) {
  const place = h("div.stack", note("Loading…"));
  promise.then(
    (content) => fill(place, content),
    (error) => fill(place, failureBox(error)),
  );
  return place;
}

// Returns a <details> element whose content is created when it is first opened.
export function disclosure(summary, content) {
  const details = h("details", h("summary", summary));
  details.addEventListener("toggle", () => details.append(content()), { once: true });
  return details;
}

// Returns a button that runs `work` and shows any error in `outlet`. While `work` runs, the button ignores clicks but
// keeps the keyboard focus.
export function action(label, outlet, work) {
  const button = h("button", { type: "button" }, label);
  button.addEventListener("click", async () => {
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true";
    fill(outlet);
    try {
      await work(button);
    } catch (error) {
      reveal(outlet, failureBox(error));
    }
    button.ariaDisabled = button.dataset.refusal ? "true" : null;
  });
  return button;
}

export function primary(button) {
  button.classList.add("primary");
  return button;
}

// Returns a button that opens another view. Unlike a link, it can be disabled.
export function viewButton(label, hash) {
  const onclick = ({ currentTarget }) => currentTarget.ariaDisabled || (location.hash = hash);
  return h("button", { type: "button", onclick }, label);
}

// Returns a button that empties `outlet`, and gives the focus back to the button that had filled it.
export function closeButton(outlet, opener) {
  const onclick = () => {
    fill(outlet);
    opener.focus();
  };
  return h("button", { type: "button", onclick }, "Close");
}

// Fills `outlet`, and scrolls to it if it is off the screen.
export function reveal(outlet, ...content) {
  fill(outlet, content).scrollIntoView({ block: "nearest" });
  return outlet;
}

// Returns a form for `action` buttons. Enter in a field presses `main`, or does nothing if there is no such button.
export function actionForm(selector, main, ...content) {
  const onkeydown = (event) => {
    if (event.key !== "Enter" || !event.target.matches("input:not([type=file])")) return;
    event.preventDefault();
    main?.click();
  };
  return h(selector, { onkeydown, onsubmit: (event) => event.preventDefault() }, content);
}
