// The page of one alias, with its present revision, its history, and the buttons that move it.

import { isDeleted, keysOf } from "../alias/engines.js";
import { deleteButton, rollBackButton } from "../alias/moves.js";
import { aliasPath } from "../alias/preview.js";
import { aliasRebuildForm } from "../alias/rebuild.js";
import { historyList, revisionBlock } from "../alias/revisions.js";
import { getJson } from "../service/api.js";
import { downloadButton } from "../service/download.js";
import { refusal, refusalNotes, restrict } from "../service/rights.js";
import { h } from "../ui/dom.js";
import { action, closeButton, note, primary, reveal, section, viewButton } from "../ui/widgets.js";

export async function aliasView(page, name) {
  // The name is taken from the URL as it stands, where a colon may be written as %3A.
  const alias = await getJson(`/aliases/${name}/history?deleted=true`, page.signal);
  const outlet = h("div.stack");
  const hasEngines = keysOf(alias).length > 0;
  const previous = alias.history.find((revision) => keysOf(revision).length > 0);
  const whyNot = refusal("build", alias.name);

  const change = viewButton("Promote or change…", `#/move?alias=${alias.name}`);
  const rebuild = action("Rebuild…", outlet, async () =>
    reveal(outlet, await aliasRebuildForm(alias, page, closeButton(outlet, rebuild)))
      .querySelector("select, input")
      .focus(),
  );
  const buttons = h(
    "div.row.end",
    !isDeleted(alias) && restrict(primary(change), whyNot),
    previous && rollBackButton(alias, previous, outlet, page),
    hasEngines && restrict(rebuild, whyNot),
    hasEngines && downloadButton("Export OCI archive", `${aliasPath(alias.name)}/export`, "alias.tar", outlet),
    !isDeleted(alias) && deleteButton(alias, outlet, page),
  );
  const pull = `trtcache pull ${alias.name}${alias.members ? " -o FOLDER" : ""}`;
  const use = alias.members ? " gets all its members, from one revision." : " gets the engine that loads on a node.";
  return h(
    "div.page",
    h("div.row", h("h1", alias.name), isDeleted(alias) && h("span.chip.caution", "deleted"), buttons),
    refusalNotes(buttons),
    outlet,
    section("Now", revisionBlock(alias, alias, page), hasEngines && note(h("code", pull), use)),
    section("History", historyList(alias, page)),
  );
}
