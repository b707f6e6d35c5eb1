// The aliases page, which shows the engines that each alias points to now, and the aliases that can be restored.

import { engineLines, isDeleted, searchText } from "../alias/engines.js";
import { getJson } from "../service/api.js";
import { refusal, refusalNotes, restrict } from "../service/rights.js";
import { h } from "../ui/dom.js";
import { aliasLink } from "../ui/format.js";
import { longTable } from "../ui/table.js";
import { note, section, time, viewButton } from "../ui/widgets.js";

const NAME = { title: "Alias", cell: ({ name }) => h("a", { href: aliasLink(name) }, name), kind: "name" };
const ENGINES = { title: "Engines", cell: (alias) => engineLines(alias), kind: "name" };
const REVISION = { title: "Revision", cell: ({ revision }) => revision, kind: "number wide-only" };
const MESSAGE = { title: "Message", cell: ({ message }) => message, kind: "name" };
const when = (title) => ({
  title,
  cell: ({ updated_at: moment, actor }) => [time(moment), actor && h("span.muted", ` by ${actor}`)],
  kind: "wide-only",
});

export async function aliasesView({ signal }) {
  const { items } = await getJson("/aliases?deleted=true", signal);
  const { live = [], deleted = [] } = Object.groupBy(items, (alias) => (isDeleted(alias) ? "deleted" : "live"));
  const buttons = h("div.row.end", restrict(viewButton("New alias…", "#/move"), refusal("build")));
  const list = live.length
    ? longTable("Aliases", [NAME, ENGINES, REVISION, when("Moved")], live, {
        text: searchText,
        controls: [],
        pageSize: 25,
      })
    : note("There are no aliases yet.");
  const about = note(
    "A name that can move, for one engine per target. ",
    h("code", "trtcache pull NAME"),
    " gets the engine that loads on a node.",
  );
  return h(
    "div.page",
    h("div.row", h("h1", "Aliases"), buttons),
    refusalNotes(buttons),
    about,
    h("div.card", list),
    deleted.length > 0 &&
      section(
        "Deleted aliases",
        note("Open one to restore it."),
        longTable("Deleted aliases", [NAME, MESSAGE, when("Deleted")], deleted, { text: searchText, pageSize: 10 }),
      ),
  );
}
