// Knows what the token may do, so that the page can disable the rest. The service still checks every request.

import { fill, h } from "../ui/dom.js";
import { getJson } from "./api.js";

const SCOPES = ["read", "build", "admin"]; // Each scope includes the scopes before it.
let current = { name: null, scope: "read", aliases: [], can_sign: false };

export const rights = () => current;

export async function loadRights(signal) {
  current = await getJson("/token", signal);
}

// Returns why the token may not do something that needs `scope`, or null if it may. `alias` is the alias to change.
export function refusal(scope, alias) {
  const { name, scope: own, aliases: patterns } = current;
  if (SCOPES.indexOf(own) < SCOPES.indexOf(scope)) return `The token ${name} has the scope ${own}, and needs ${scope}.`;
  if (!alias || patterns.length === 0 || patterns.some((pattern) => matches(pattern, alias))) return null;
  return `The token ${name} may change only the aliases ${patterns.join(", ")}.`;
}

// Matches a glob with * and ?. A regular expression could take exponential time on a pattern with many stars.
function matches(pattern, name) {
  let ends = [0]; // The pattern so far matches the name up to each of these positions, which are in rising order.
  for (const sign of pattern) {
    if (sign === "*") ends = [...Array(name.length + 1).keys()].filter((end) => end >= ends[0]);
    else ends = ends.filter((end) => end < name.length && ["?", name[end]].includes(sign)).map((end) => end + 1);
  }
  return ends.includes(name.length);
}

// Disables a button if there is a reason, and otherwise enables it. It stays focusable, so its reason can be read out.
export function restrict(button, reason) {
  button.ariaDisabled = reason ? "true" : null;
  for (const name of ["title", "data-refusal"]) {
    if (reason) button.setAttribute(name, reason);
    else button.removeAttribute(name);
  }
  return button;
}

// Writes out why the buttons in `element` are disabled, because a touch screen shows no tooltips.
export function refusalNotes(element, place = h("div.refusals")) {
  const byReason = Map.groupBy(
    element.querySelectorAll("[data-refusal]:not([hidden])"),
    (button) => button.dataset.refusal,
  );
  const names = (buttons) => [...new Set(buttons.map((it) => it.textContent.replace("…", "")))].join(", ");
  return fill(
    place,
    [...byReason].map(([reason, buttons]) => h("small", h("b", names(buttons)), `: ${reason}`)),
  );
}
