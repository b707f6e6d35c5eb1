// The build form's editor for one optimization profile. It has a row for each named dimension, and a row for each input
// that names cannot describe.

import { h } from "../ui/dom.js";
import { invalid } from "./values.js";

const BOUNDS = ["min", "opt", "max"];
const MOST_AXES_SHOWN = 3;

export function profileEditor(onChange) {
  const dims = rowList("Dimension", "Add a dimension", onChange);
  const inputs = rowList("Input", "Add an input", onChange);
  const shapeText = (sizes) => (sizes ? sizes.join("x") || "scalar" : "");

  // Adds a row for all that a `profile_required` error asks for. Only the batch comes with suggested values.
  function ask({ dimensions: wanted = [], needs_profile: unnamed = [], example }) {
    for (const { name, suggested, axes } of wanted) dims.ask(name, { values: suggested ?? [], hint: placesOf(axes) });
    for (const { input, values } of unnamed) {
      const shapes = BOUNDS.map((bound) => example.profiles[0][input][bound]);
      const texts = shapes.map(shapeText);
      const hint = values ? "This input is used as a shape, so give its values." : `Write each as ${texts[2]}.`;
      inputs.ask(input, shapes.flat().every(Number.isInteger) ? { values: texts } : { placeholders: texts, hint });
    }
    onChange();
  }

  // Fills in a request's `dims`, and its `profiles` if there is only one. Returns the request's other options.
  function load({ dims: named = {}, profiles, ...rest }) {
    for (const [name, values] of Object.entries(named)) dims.add(name, { values });
    if (profiles?.length !== 1) return { ...rest, profiles };
    for (const [name, range] of Object.entries(profiles[0])) {
      inputs.add(name, { values: BOUNDS.map((bound) => shapeText(range[bound])) });
    }
    return rest;
  }

  function read() {
    const sizes = dims.typed().map(([name, texts]) => [name, sizesOf(name, texts)]);
    const ranges = inputs.typed().map(([name, texts]) => [name, rangeOf(name, texts)]);
    return {
      ...(sizes.length > 0 && { dims: Object.fromEntries(sizes) }),
      ...(ranges.length > 0 && { profiles: [Object.fromEntries(ranges)] }),
    };
  }

  const advice = h("small", "Leave it empty, and the service asks for what the model needs.");
  const element = h("div.stack", dims.rows, inputs.rows, h("div.row", dims.button, inputs.button, advice));

  // Focuses the first row that still lacks its sizes, or else the first row.
  function focus() {
    const rows = [...element.querySelectorAll(".range")].map((row) => [...row.querySelectorAll("input")].slice(1));
    (rows.find((fields) => fields.every(({ value }) => !value)) ?? rows[0])?.[0].focus();
  }

  // Removes the rows that the service asked for, because they belong to the model that was chosen then.
  function forgetAsked() {
    for (const row of element.querySelectorAll("[data-asked]")) row.remove();
  }

  return { element, ask, load, read, focus, forgetAsked };
}

function rowList(kind, buttonLabel, onChange) {
  const rows = h("div.stack");
  const button = h("button", { type: "button", onclick: () => add("").querySelector("input").focus() }, buttonLabel);
  const textsOf = (row) => [...row.querySelectorAll("input")].map(({ value }) => value);
  const examples = kind === "Input" ? ["1x3x224x224", "as max", "8x3x224x224"] : ["", "as max", ""];

  function add(name, { values = [], placeholders = examples, hint } = {}) {
    const text = (label, value, placeholder) =>
      h("label.field", h("span", label), h("input", { value, placeholder, spellcheck: "false", autocomplete: "off" }));
    const remove = () => {
      row.remove();
      button.focus();
      onChange();
    };
    const row = h(
      "div.range",
      { role: "group", "aria-label": `${kind} ${name}`.trim() },
      text(kind, name),
      BOUNDS.map((bound, index) => text(bound, values[index], placeholders[index])),
      h("button", { type: "button", onclick: remove }, "Remove"),
      hint && h("small", hint),
    );
    return rows.appendChild(row);
  }

  function ask(name, content) {
    if ([...rows.children].every((row) => textsOf(row)[0] !== name)) add(name, content).dataset.asked = "";
  }

  // Returns [name, [min, opt, max]] for each row that has a size. The service asks again for the other rows.
  function typed() {
    const all = [...rows.children].map(textsOf).map(([name, ...texts]) => [name, texts.map((text) => text.trim())]);
    const filled = all.filter(([, texts]) => texts.some(Boolean));
    const twice = filled.find(([name], index) => filled.findIndex(([other]) => other === name) < index);
    if (twice) {
      throw invalid(
        `The profile has the ${kind.toLowerCase()} "${twice[0]}" twice. Several profiles go in the JSON field.`,
      );
    }
    return filled;
  }

  return { rows, button, add, ask, typed };
}

function placesOf(axes) {
  const places = axes.slice(0, MOST_AXES_SHOWN).map(({ input, axis }) => `axis ${axis} of ${input}`);
  const more = axes.length - places.length;
  return `It is ${places.join(", ")}${more ? `, and ${more} more` : ""}.`;
}

// Returns one size for a fixed dimension, or [min, max], or [min, opt, max].
function sizesOf(name, texts) {
  const wrong = texts.findIndex((text) => !/^\d{0,15}$/.test(text));
  if (wrong >= 0) throw invalid(`The ${BOUNDS[wrong]} of "${name}" is "${texts[wrong]}". Write one whole number.`);
  const sizes = texts.filter(Boolean).map(Number);
  if (sizes.length === 2 && texts[1]) throw invalid(`"${name}" needs both its min and its max, or only one size.`);
  return sizes;
}

function rangeOf(name, texts) {
  const given = BOUNDS.map((bound, index) => [bound, texts[index]]).filter(([, text]) => text);
  return Object.fromEntries(given.map(([bound, text]) => [bound, dimensions(text, `The ${bound} of "${name}"`)]));
}

// Parses a shape that is written as in trtexec (1x3x224), on this page (1×3×224) or in JSON ([1, 3, 224]).
function dimensions(text, what) {
  if (text.toLowerCase() === "scalar") return [];
  const sizes = text
    .replace(/^\[(.*)\]$/, "$1")
    .trim()
    .split(/\s*[x×,]\s*|\s+/i);
  if (!sizes.every((size) => /^-?\d{1,15}$/.test(size)))
    throw invalid(`${what} is "${text}". Write it as 1x3x224x224.`);
  return sizes.map(Number);
}
