// The form that rebuilds an alias's engines for the present TensorRT or another GPU, and adds them beside the old ones.

import { progressPanel } from "../form/sending.js";
import { targetChoice } from "../form/target.js";
import { pruned } from "../form/values.js";
import { getJson, sendJson } from "../service/api.js";
import { fill, h } from "../ui/dom.js";
import { announce } from "../ui/notice.js";
import { foldingTable } from "../ui/table.js";
import { action, actionForm, keyLink, note, primary, reveal, section, warningsBox } from "../ui/widgets.js";
import { withFieldNames } from "../ui/wording.js";
import { engineName, entriesOf, targetText } from "./engines.js";
import { messageField, movedBoxes } from "./moves.js";
import { aliasPath } from "./preview.js";

const WAIT_SECONDS = 3;
const STATUSES = {
  current: "It is for this target already",
  covered: "Another engine of the alias is for this target",
  absent: "It would be built",
  queued: "Queued",
  building: "Building",
  ready: "Built, but not yet in the alias",
  added: "Added",
};

export async function aliasRebuildForm(alias, page, close) {
  const target = targetChoice((await getJson("/targets", page.signal)).items, { isRebuild: true });
  const message = messageField();
  const outlet = h("div.stack");
  const table = h("div.stack");
  const read = () => ({ target: pruned(target.read()), message: message.read() });
  const send = (query, body, options) => sendJson("POST", `${aliasPath(alias.name)}/rebuild?${query}`, body, options);

  const ask = action("Ask without building", outlet, async () =>
    reveal(table, outcomes(alias, await send("dry_run=true", read(), page))),
  );
  const rebuild = action("Rebuild and add", outlet, async () => {
    const [asked, panel] = [read(), progressPanel(outlet, page.signal)];
    close.addEventListener("click", panel.stop);
    panel.say("Building. The alias moves only while this page is open; if you leave, rebuild again to finish.");
    let result = { status: "building", started: [] };
    while (result.status === "building") {
      // A full queue makes the service answer at once, so each round takes at least a second.
      const pause = new Promise((resolve) => setTimeout(resolve, 1000));
      result = await send(`wait=${WAIT_SECONDS}`, { ...asked, started: result.started }, panel);
      fill(table, outcomes(alias, result));
      if (result.status === "building") await pause;
    }
    if (result.status === "moved") {
      announce(movedBoxes(result), h("div.card", outcomes(alias, result)));
      return page.reload();
    }
    reveal(
      outlet,
      h("p.box", { role: "status" }, "Nothing was added, so the alias stays."),
      warningsBox(result.warnings),
    );
  });

  const about = note("The new engines join the old ones in one revision, so old and new nodes each get their own.");
  const fields = h("div.pair", { onchange: () => fill(table) }, h("div.stack", target.element), message.element);
  const buttons = h("div.row", primary(rebuild), ask, close);
  return section("Rebuild", actionForm("form.stack", null, about, fields, buttons, outlet, table));
}

function outcomes(alias, { engines }) {
  const known = new Map(entriesOf(alias).map(({ engine }) => [engine.key, engine]));
  const source = ({ key, member }) =>
    h("span.row.tight", member && h("span.chip.mark", member), engineName(known.get(key) ?? { key }));
  const result = ({ status, error }) =>
    error ? h("span.bad", withFieldNames(error.detail)) : (STATUSES[status] ?? status);
  const built = ({ status, new_key: key, target }) =>
    h(
      "span.row.tight",
      key && !["absent", "current"].includes(status) && keyLink(key),
      target && h("span.muted", targetText({ target })),
    );
  const columns = [
    { title: "Engine", cell: source, kind: "name" },
    { title: "Result", cell: result, kind: "name" },
    { title: "New engine", cell: built, kind: "name" },
  ];
  return foldingTable("Rebuilt engines", columns, engines);
}
