// The build form's editor for one optimization profile, with a row for each input.

import { Problem } from "../service/problem.js";
import { fill, h } from "../ui/dom.js";

const BOUNDS = ["min", "opt", "max"];

export function profileEditor(onChange) {
  const rows = h("div.stack");

  function row(name = "", range = {}) {
    const text = (label, value, placeholder) =>
      h("label.field", h("span", label), h("input", { value, placeholder, spellcheck: "false", autocomplete: "off" }));
    const remove = () => {
      element.remove();
      add.focus();
      onChange();
    };
    const element = h(
      "div.range",
      text("Input", name),
      BOUNDS.map((bound) =>
        text(bound, range[bound] && (range[bound].join("x") || "scalar"), bound === "opt" ? "as max" : "1x3x224x224"),
      ),
      h("button", { type: "button", onclick: remove }, "Remove"),
    );
    return element;
  }

  const addRow = () => rows.appendChild(row()).querySelector("input").focus();
  const add = h("button", { type: "button", onclick: addRow }, "Add an input");

  return {
    element: h(
      "div.stack",
      rows,
      h("div.row", add, h("small", "Leave it empty, and the service suggests one if the model needs it.")),
    ),
    set(profile) {
      fill(
        rows,
        Object.entries(profile).map(([name, range]) => row(name, range)),
      );
      rows.querySelector("input")?.focus();
    },
    read() {
      const typed = [...rows.children].map((it) => [...it.querySelectorAll("input")].map(({ value }) => value));
      const ranges = typed
        .filter((texts) => texts.some((text) => text.trim()))
        .map(([name, ...texts]) => [name, rangeOf(name, texts)]);
      const twice = ranges.find(([name], index) => ranges.findIndex(([other]) => other === name) < index);
      if (twice) throw invalid(`The profile has the input "${twice[0]}" twice. Several profiles go in the JSON field.`);
      return ranges.length ? [Object.fromEntries(ranges)] : undefined;
    },
  };
}

export const invalid = (detail) => new Problem({ code: "invalid_options", detail });

function rangeOf(name, texts) {
  const given = BOUNDS.map((bound, index) => [bound, texts[index].trim()]).filter(([, text]) => text);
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
