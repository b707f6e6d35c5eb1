// Renders the service's errors.

import { Problem } from "../service/problem.js";
import { h } from "./dom.js";
import { indented } from "./format.js";

const STANDARD = new Set(["type", "title", "status", "code", "detail", "retryable"]);

export function problemBox(problem, ...offers) {
  const particulars = Object.entries(problem).filter(([name]) => !STANDARD.has(name));
  const member = ([name, value]) => [
    h("dt", name),
    h("dd", h("pre", typeof value === "string" ? value : indented(value))),
  ];
  return h(
    "div.box.problem",
    { role: "alert" },
    h("p", h("code", problem.code), problem.retryable && h("span.muted", " · the same request may succeed later")),
    h("p.detail", problem.detail),
    particulars.length > 0 && h("details", h("summary", "Particulars"), h("dl.facts", particulars.map(member))),
    offers,
  );
}

// Returns an error box for any thrown value, or null for an aborted request.
export function failureBox(error) {
  if (error instanceof Problem) return problemBox(error.members);
  if (error.name === "AbortError") return null;
  reportError(error);
  return problemBox({ code: "page_error", detail: `This page has a fault: ${error.message}` });
}
