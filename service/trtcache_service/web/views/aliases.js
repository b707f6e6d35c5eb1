// The aliases page, which shows the engines that each alias points to now and its history.

import { getJson, request } from "../service/api.js";
import { h } from "../ui/dom.js";
import { hardware, library } from "../ui/format.js";
import { longTable } from "../ui/table.js";
import { action, disclosure, keyLink, later, note, time } from "../ui/widgets.js";

export const aliasPath = (name) => `/aliases/${encodeURIComponent(name)}`;

// Returns the header that makes an update fail if someone else has changed the alias since it was loaded.
export const ifUnchanged = (alias) => ({ "If-Match": `"${alias.revision}"` });

export function aliasChips(aliases, key) {
  const naming = aliases.filter(({ engines }) => engines.some((engine) => engine.key === key));
  return naming.map(({ name }) => h("a.chip.mark", { href: "#/aliases", title: `Alias ${name}` }, name));
}

export async function aliasesView(page) {
  const { items } = await getJson("/aliases", page.signal);
  const outlet = h("div.stack");
  const change = (label, question, alias, method, suffix) =>
    action(label, outlet, async () => {
      if (!confirm(question)) return;
      await request(aliasPath(alias.name) + suffix, { method, headers: ifUnchanged(alias) });
      page.reload();
    });

  async function history(alias) {
    const { history: revisions } = await getJson(`${aliasPath(alias.name)}/history`, page.signal);
    const earlier = revisions.filter(({ revision }) => revision < alias.revision);
    const rollBack = ({ revision, engines }) =>
      engines.length > 0 &&
      change(
        "Roll back",
        `Move ${alias.name} back to revision ${revision}?`,
        alias,
        "POST",
        `/rollback?to=${revision}`,
      );
    const columns = [REVISION, ENGINES, MOVED, { title: h("span.unseen", "Action"), cell: rollBack, kind: "number" }];
    return earlier.length
      ? longTable("Earlier revisions", columns, earlier, { text: keysOf })
      : note("It has never moved.");
  }

  const remove = (alias) => change("Delete", `Delete the alias ${alias.name}? Its engines stay.`, alias, "DELETE", "");
  const columns = [
    { title: "Alias", cell: ({ name }) => h("b", name), kind: "name" },
    { ...ENGINES, cell: (alias) => [ENGINES.cell(alias), disclosure("History", () => later(history(alias)))] },
    REVISION,
    MOVED,
    { title: h("span.unseen", "Action"), cell: remove, kind: "number" },
  ];
  const list = items.length
    ? longTable("Aliases", columns, items, { text: (alias) => `${alias.name} ${keysOf(alias)}`, pageSize: 25 })
    : note("There are no aliases yet. An engine's page can point one at it.");
  const about = note(
    "A name that can move, for one engine per target. ",
    h("code", "trtcache pull NAME"),
    " gets the one that loads on a node.",
  );
  return h("div.page", h("h1", "Aliases"), about, outlet, h("div.card", list));
}

const keysOf = ({ engines }) => engines.map(({ key }) => key).join(" ");
const engineLine = (engine) =>
  h(
    "div",
    keyLink(engine.key),
    ` ${library(engine.target)}`,
    h("span.muted", ` · ${hardware(engine)} · ${engine.target.platform}`),
  );

const ENGINES = {
  title: "Engines",
  cell: ({ engines, damaged }) =>
    engines.length ? engines.map(engineLine) : h("span.muted", damaged ? "damaged: set it again" : "deleted"),
  kind: "name",
};
const REVISION = { title: "Revision", cell: ({ revision }) => revision, kind: "number" };
const MOVED = { title: "Moved", cell: ({ updated_at }) => time(updated_at), kind: "number wide-only" };
