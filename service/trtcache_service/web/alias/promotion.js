// The data and limits of a promotion, which moves an alias only if its new engines behave like the present ones.

import { DATA_HINT, comparisonFigures, preprocessField } from "../engine/outputs.js";
import { fileFields } from "../form/files.js";
import { invalid } from "../form/values.js";
import { sendJson } from "../service/api.js";
import { fill, h } from "../ui/dom.js";
import { failureBox, problemBox } from "../ui/problem.js";
import { field, note, section } from "../ui/widgets.js";
import { ifUnchanged } from "./moves.js";
import { aliasPath } from "./preview.js";

const WAIT_SECONDS = 10;

export function promotionFields() {
  const minCosine = h("input", { type: "number", min: -1, max: 1, step: "any", placeholder: "0.99" });
  const minAgreement = h("input", { type: "number", min: 0, max: 1, step: "any", placeholder: "not checked" });
  const preprocess = preprocessField();
  const dataFields = h("div.stack");
  const dataByMember = new Map(); // A member's field is kept while it is not shown, so that its file stays chosen.
  let members = [];

  // Shows one file field for each member that gets a new engine, because members take different inputs.
  function askFor(changed) {
    members = changed;
    for (const member of members.filter((it) => !dataByMember.has(it))) {
      const label = member ? `Validation data for ${member}` : "Validation data";
      const data = fileFields([{ name: "validation_data", label, hint: DATA_HINT }]);
      dataByMember.set(member, { ...data, label });
    }
    fill(
      dataFields,
      members.map((member) => dataByMember.get(member).element),
    );
  }

  // Uploads the data and waits for the comparisons. `openPanel` shows the progress. Resolves once the alias has moved.
  async function promote(alias, body, openPanel) {
    const files = members.map((member) => [member, dataByMember.get(member).chosen("validation_data")]);
    const [lacking] = files.find(([, file]) => !file) ?? [];
    if (lacking !== undefined) {
      throw invalid(`Choose a file in “${dataByMember.get(lacking).label}”, on which the engines are compared.`);
    }
    const limit = (name, input) => input.value && { [name]: input.valueAsNumber };
    const limits = { ...limit("min_cosine", minCosine), ...limit("min_top1_agreement", minAgreement) };
    const asked = { ...body, ...limits, ...preprocess.read(), member_data: {} };
    const panel = openPanel();
    for (const [member, file] of files) {
      const digest = await panel.sendBlob(file);
      if (member) asked.member_data[member] = digest;
      else asked.validation_data = digest;
    }
    const path = `${aliasPath(alias.name)}/promote?wait=${WAIT_SECONDS}`;
    let place;
    for (;;) {
      panel.say(
        `${place ? `Waiting at place ${place} in the queue` : "Comparing"}. The alias moves only while this page is open.`,
      );
      const promotion = await sendJson("POST", path, asked, { headers: ifUnchanged(alias), signal: panel.signal });
      if (promotion.status === "promoted") return promotion;
      place = promotion.comparisons.find((it) => it.queue_position)?.queue_position;
    }
  }

  const element = section(
    "Check before moving",
    note("Each new engine's graph is compared with the present one's on your data, on the CPU."),
    h(
      "div.pair",
      h("div.stack", dataFields, preprocess.element),
      h("div.fields", field("Least cosine", minCosine), field("Least top-1 agreement", minAgreement, "From 0 to 1")),
    ),
  );
  return { element, askFor, promote };
}

// Renders the error of a promotion. A refusal comes with the figures of each comparison.
export function refusalBox(error) {
  if (!["accuracy_not_met", "interface_changed"].includes(error.members?.code)) return failureBox(error);
  const { code, detail, comparisons = [] } = error.members;
  const worded = detail.replace(
    "To move it without the check, set it.",
    "If that is intended, press “Move without a check”.",
  );
  return problemBox({ code, detail: worded }, comparisons.map(comparisonFigures));
}
