// Reads and shows the engines of an alias's revision.

import { h } from "../ui/dom.js";
import { hardware, library, shortKey } from "../ui/format.js";
import { precisionBadge } from "../ui/widgets.js";

// Returns {member, engine} for each engine of a revision. The member is "" if the alias has no members.
export function entriesOf({ engines, members = { "": engines } }) {
  return Object.entries(members).flatMap(([member, own]) => own.map((engine) => ({ member, engine })));
}

export const keysOf = (revision) => entriesOf(revision).map(({ engine }) => engine.key);
export const isDeleted = (revision) => !revision.damaged && keysOf(revision).length === 0;

// Returns the request body that gives an alias these entries.
export function bodyOf(entries) {
  const keys = (some) => some.map(({ engine }) => engine.key);
  if (entries.every(({ member }) => !member)) return { keys: keys(entries) };
  const members = [...Map.groupBy(entries, ({ member }) => member)].map(([member, own]) => [member, keys(own)]);
  return { members: Object.fromEntries(members) };
}

export const targetText = (engine) => `${library(engine.target)} · ${hardware(engine)} · ${engine.target.platform}`;

export function engineName({ key, name, precision }) {
  return h(
    "span.row.tight",
    h("a", { href: `#/engines/${key}` }, name && [h("b", name), " "], h("span.key", shortKey(key))),
    precision && precisionBadge({ precision }),
  );
}

export function engineLine(engine, member, ...more) {
  const parts = engine.parts?.length > 0 && h("span.chip", `${engine.parts.length} parts`);
  const target = h("span.muted", targetText(engine));
  return h("div.row.tight.engine", member && h("span.chip.mark", member), engineName(engine), parts, target, more);
}

// Lists a revision's engines. With `withDigests`, each has the SHA-256 that it had when the revision was made.
export function engineLines(revision, { withDigests = false } = {}) {
  if (revision.damaged) return h("span.bad", "This revision is damaged. Roll the alias back, or set it again.");
  if (isDeleted(revision)) return h("span.muted", "Deleted");
  const digest = ({ sha256 }) =>
    withDigests && sha256 && h("code.muted", { title: sha256 }, `sha256:${shortKey(sha256)}`);
  return entriesOf(revision).map(({ member, engine }) => engineLine(engine, member, digest(engine)));
}

export function searchText(revision) {
  const words = ({ member, engine }) => [member, engine.name, engine.precision, engine.key, targetText(engine)];
  return [revision.name, revision.actor, revision.message, ...entriesOf(revision).flatMap(words)].join(" ");
}
