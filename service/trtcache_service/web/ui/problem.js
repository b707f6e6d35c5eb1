// Renders the service's errors.

import { Problem } from "../service/problem.js";
import { h } from "./dom.js";
import { aliasLink, indented } from "./format.js";
import { withFieldNames } from "./wording.js";

// `hint` names the HTTP route of the remedy. The page offers its own links and buttons instead.
const STANDARD = new Set(["type", "title", "status", "code", "detail", "retryable", "remedy", "hint"]);

const link = (href, text) => h("a.button", { href }, text);
const buildForm = () => link("#/build", "Open the build form");
const job = ({ key }) => key && link(`#/engines/${key}`, "Follow the build");
const REMEDIES = new Map([
  ["build", buildForm],
  ["calibrate", buildForm],
  ["upload", buildForm],
  ["wait", job],
  [
    "list_aliases",
    ({ aliases }) =>
      aliases?.map((name) => link(aliasLink(name), `Open ${name}`)) ?? link("#/aliases", "See the aliases"),
  ],
]);

export function problemBox(problem, ...offers) {
  const particulars = Object.entries(problem).filter(([name]) => !STANDARD.has(name));
  const member = ([name, value]) => [
    h("dt", name),
    h("dd", h("pre", typeof value === "string" ? value : indented(value))),
  ];
  const remedy = REMEDIES.get(problem.remedy)?.(problem);
  return h(
    "div.box.problem",
    { role: "alert" },
    h("p", h("code", problem.code), problem.retryable && h("span.muted", " · the same request may succeed later")),
    h("p.detail", withFieldNames(problem.detail)),
    remedy && h("div.row", remedy),
    offers,
    particulars.length > 0 && h("details", h("summary", "Particulars"), h("dl.facts", particulars.map(member))),
  );
}

// Returns an error box for any thrown value, or null for an aborted request.
export function failureBox(error) {
  if (error instanceof Problem) return problemBox(error.members);
  if (error.name === "AbortError") return null;
  reportError(error);
  return problemBox({ code: "page_error", detail: `This page has a fault: ${error.message}` });
}
