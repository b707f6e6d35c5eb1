// Shows the revisions of an alias: who made each and why, its engines, and whether it is signed.

import { signButton, signedMark, unsignedMark } from "../engine/signature.js";
import { getText } from "../service/api.js";
import { refusalNotes } from "../service/rights.js";
import { h } from "../ui/dom.js";
import { count } from "../ui/format.js";
import { later, note, time } from "../ui/widgets.js";
import { engineLines, keysOf } from "./engines.js";
import { rollBackButton } from "./moves.js";
import { aliasPath } from "./preview.js";

const SHOWN_AT_ONCE = 10; // Each revision that is shown costs a request for its attestation.

export function revisionBlock(alias, revision, page) {
  const outlet = h("div.stack");
  const hasEngines = keysOf(revision).length > 0;
  const isEarlier = revision.revision < alias.revision;
  const controls = h(
    "div.row.end",
    hasEngines && later(signature(alias, revision, outlet, page)),
    hasEngines && isEarlier && rollBackButton(alias, revision, outlet, page),
  );
  const title = `Revision ${revision.revision}`;
  return h(
    "article.stack.revision",
    { "aria-label": title, tabindex: -1 },
    h(
      "div.row",
      h("h3", title),
      h("span.muted", time(revision.updated_at), revision.actor && ` by ${revision.actor}`),
      controls,
    ),
    revision.message && h("p.detail", revision.message),
    engineLines(revision, { withDigests: true }),
    outlet,
  );
}

export function historyList(alias, page) {
  if (alias.history.length === 0) return note("It has never moved.");
  const list = h("div.stack");
  const more = h("button", { type: "button", onclick: () => showMore()[0].focus() });

  function showMore() {
    const next = alias.history.slice(list.children.length, list.children.length + SHOWN_AT_ONCE);
    const blocks = next.map((revision) => revisionBlock(alias, revision, page));
    list.append(...blocks);
    const left = alias.history.length - list.children.length;
    Object.assign(more, { hidden: left === 0, textContent: `Show older (${count(left)})` });
    return blocks;
  }

  showMore();
  return [list, h("div.row", more)];
}

async function signature(alias, { revision }, outlet, page) {
  const path = `${aliasPath(alias.name)}/attestation?revision=${revision}`;
  try {
    await getText(path, page.signal);
    return signedMark(path, `${alias.name.replace(":", "-")}-${revision}`, outlet);
  } catch (error) {
    if (error.members?.code !== "not_found") throw error;
    const subject = `revision ${revision} of ${alias.name}, and its engines`;
    const mark = unsignedMark(
      revision === alias.revision && signButton(subject, aliasPath(alias.name), alias.name, outlet, page),
    );
    return [mark, refusalNotes(mark)];
  }
}
