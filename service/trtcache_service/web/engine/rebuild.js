// The form that builds an engine again from its kept source.

import { targetChoice } from "../form/target.js";
import { merged, parsed, pruned } from "../form/values.js";
import { getJson, sendJson } from "../service/api.js";
import { h } from "../ui/dom.js";
import { announce, success } from "../ui/notice.js";
import { REQUESTABLE } from "../ui/precisions.js";
import { action, actionForm, field, keyLink, note, primary, reveal, section, select } from "../ui/widgets.js";
import { missSection } from "./miss.js";

export async function rebuildForm(record, { signal }, close) {
  const target = targetChoice((await getJson("/targets", signal)).items, { isRebuild: true });
  const precision = select({}, [["", "The same as before"], ...REQUESTABLE.map((value) => [value, value])]);
  const json = h("textarea", { rows: 2, spellcheck: "false", placeholder: '{"dims": {"batch": [1, 8, 32]}}' });
  const outlet = h("div.stack");

  function send(isDryRun) {
    const options = merged(pruned({ target: target.read(), precision: precision.value }), parsed(json.value));
    return sendJson("POST", `${record.links.self}/rebuild?dry_run=${isDryRun}`, { options }, { signal });
  }

  const isCurrent = () => h("p.box", { role: "status" }, "That gives this same engine, so there is nothing to build.");
  const ask = action("Ask without building", outlet, async () => {
    const answer = await send(true);
    if (answer.key === record.key) return reveal(outlet, isCurrent());
    if (answer.status === "absent") return reveal(outlet, missSection(answer));
    const state = answer.status === "ready" ? "In the cache: " : "Being built: ";
    reveal(outlet, h("p.box", { role: "status" }, state, keyLink(answer.key)));
  });
  const rebuild = action("Rebuild", outlet, async () => {
    const answer = await send(false);
    if (answer.key === record.key) return reveal(outlet, isCurrent());
    announce(success("This is the rebuild of ", keyLink(record.key), ". No alias has moved."));
    location.hash = `#/engines/${answer.key}`;
  });
  const fields = h(
    "div.pair",
    h("div.stack", target.element),
    h("div.stack", field("Precision", precision), field("More options, as JSON", json)),
  );
  const about = note("It builds from the kept files with the service's present TensorRT. This engine stays.");
  return section(
    "Rebuild",
    actionForm("form.stack", rebuild, about, fields, h("div.row", primary(rebuild), ask, close), outlet),
  );
}
