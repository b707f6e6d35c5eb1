// Compares the outputs of two engines on the user's data, and shows the figures.

import { fileFields } from "../form/files.js";
import { progressPanel } from "../form/sending.js";
import { parsed } from "../form/values.js";
import { getJson, sendJson } from "../service/api.js";
import { Problem } from "../service/problem.js";
import { refusal, refusalNotes, restrict } from "../service/rights.js";
import { fill, h } from "../ui/dom.js";
import { counted } from "../ui/format.js";
import { action, actionForm, field, keyLink, note, reveal, section, warningsBox } from "../ui/widgets.js";
import { outputs } from "./accuracy.js";
import { whyNoRebuild } from "./source.js";

export const DATA_HINT = ".npy, .npz, or a zip of those or of images";

export function comparisonFigures(comparison) {
  const [first, second] = comparison.keys.map(keyLink);
  const samples = counted(comparison.samples, "sample");
  return h("div.stack", h("p", second, " against ", first, ` on ${samples}`), outputs("Compared outputs", comparison));
}

// Returns the field for the recipe that turns images into inputs. Its `read` gives the members to add to a request.
export function preprocessField() {
  const json = h("textarea", { rows: 1, spellcheck: "false" });
  const element = field(
    "Image preprocessing, as JSON",
    json,
    "Only for images, if neither engine's request has a recipe",
  );
  return { element, read: () => (json.value.trim() ? { preprocess: parsed(json.value) } : {}) };
}

export function outputsSection(records, { signal }) {
  const outlet = h("div.stack");
  const data = fileFields([{ name: "validation_data", label: "Validation data", hint: DATA_HINT, required: true }]);
  const preprocess = preprocessField();
  const button = action("Compare outputs", outlet, async () => {
    if (!form.reportValidity()) return;
    const asked = { key: records[0].key, other: records[1].key, ...preprocess.read() };
    const panel = progressPanel(outlet, signal);
    asked.validation_data = await panel.sendBlob(data.chosen("validation_data"));
    panel.say("Comparing");
    let job = await sendJson("POST", "/comparisons", asked, panel);
    while (["queued", "building"].includes(job.status)) job = await getJson(`${job.links.self}?wait=10`, panel.signal);
    if (job.status !== "ready")
      throw new Problem(job.error ?? { code: "cancelled", detail: "The comparison was cancelled." });
    reveal(outlet, warningsBox(job.warnings), comparisonFigures(job));
  });
  const lacks = records.map(
    (it, index) => whyNoRebuild(it) && `${"AB"[index]} cannot be compared. ${whyNoRebuild(it)}`,
  );
  const row = h("div.row", restrict(button, refusal("build") ?? lacks.find(Boolean)));
  const about = note("Both graphs run on the CPU with their precision simulated, and A's outputs count as right.");
  const fields = h(
    "div.pair",
    { onchange: () => button.ariaDisabled || fill(outlet) },
    data.element,
    preprocess.element,
  );
  const form = actionForm("form.stack", button, about, fields, row, refusalNotes(row), outlet);
  return section("Outputs on your data", form);
}
