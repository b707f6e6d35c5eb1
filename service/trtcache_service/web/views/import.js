// The page that imports a plan that was built elsewhere, or an OCI archive from another cache.

import { engineLine } from "../alias/engines.js";
import { fileFields } from "../form/files.js";
import { progressPanel } from "../form/sending.js";
import { labelsOf, pruned } from "../form/values.js";
import { refusal, refusalNotes, restrict } from "../service/rights.js";
import { fill, h } from "../ui/dom.js";
import { aliasLink, counted, modelName } from "../ui/format.js";
import { announce, success } from "../ui/notice.js";
import { PRECISIONS } from "../ui/precisions.js";
import { action, actionForm, field, note, primary, reveal, section, select, warningsBox } from "../ui/widgets.js";

const PLATFORMS = ["linux-x86_64", "linux-aarch64", "windows-x86_64"];
const LEVELS = ["same_compute_capability", "ampere_plus"];
const FILE = {
  name: "engine",
  label: "Plan or archive",
  hint: "A plan from trtexec, ONNX Runtime or Ultralytics, or a .tar from “Export OCI archive”",
  required: true,
};
const PLAN_FILES = [
  { name: "info", label: "Layer info", hint: "The JSON of TensorRT's engine inspector, if you have it" },
  { name: "calibration_table", label: "Calibration table", hint: "From TensorRT or ONNX Runtime, if it has one" },
];

export function importView({ signal }) {
  const outlet = h("div.stack");
  const file = fileFields([FILE]);
  const plan = planFields();
  const aboutArchive = note("This is an archive. It describes its own engines, and it moves its alias if it has one.");

  async function adapt() {
    const chosen = file.chosen("engine");
    const isArchive = Boolean(chosen) && (await isTar(chosen));
    if (chosen !== file.chosen("engine")) return;
    plan.element.hidden = plan.element.disabled = !chosen || isArchive;
    aboutArchive.hidden = !isArchive;
    fill(outlet);
  }

  const button = action("Import", outlet, async () => {
    await adapt();
    if (!form.reportValidity()) return;
    const body = await file.appendTo(plan.element.disabled ? new FormData() : await plan.body());
    const result = await progressPanel(outlet, signal).send("/imports", body);
    if (result.engines) return reveal(outlet, archiveOutcome(result));
    announce(success(result.cached ? "The cache had this plan already." : "The plan was imported."));
    location.hash = `#/engines/${result.key}`;
  });

  const row = h("div.row", restrict(primary(button), refusal("admin")));
  const choice = h("div.card", { onchange: adapt }, file.element, aboutArchive);
  const form = actionForm("form.page", button, h("h1", "Import"), choice, plan.element, row, refusalNotes(row), outlet);
  aboutArchive.hidden = true;
  return form;
}

// A tar file has "ustar" at byte 257. The JSON that Ultralytics puts before a plan could have it there by chance.
async function isTar(file) {
  const start = await file
    .slice(0, 262)
    .arrayBuffer()
    .catch(() => new ArrayBuffer()); // The upload reports a lost file.
  const text = new TextDecoder("latin1").decode(start);
  return text.slice(257) === "ustar" && text[4] !== "{";
}

function planFields() {
  const text = (attributes) => h("input", { spellcheck: "false", autocomplete: "off", ...attributes });
  const whole = () => h("input", { type: "number", min: 1, step: 1 });
  const choices = (first, values) => [["", first], ...values.map((value) => [value, value])];
  const platform = text({ required: true, list: "platforms" });
  const capabilities = text({ required: true });
  const [gpu, version, smCount, cuda] = [text(), text(), whole(), whole()];
  const level = select(
    { onchange: () => (capabilities.required = level.value !== "ampere_plus") },
    choices("none", LEVELS),
  );
  const isVersionCompatible = h("input", { type: "checkbox" });
  const precision = select({}, choices("unknown", PRECISIONS));
  const labels = h("textarea", { rows: 2, spellcheck: "false", placeholder: "team=vision" });
  const files = fileFields(PLAN_FILES);

  function body() {
    const target = pruned({
      platform: platform.value.trim(),
      compute_capability: capabilities.value.trim(),
      gpu: gpu.value.trim(),
      sm_count: smCount.valueAsNumber || undefined,
      cuda: cuda.valueAsNumber || undefined,
      hardware_compatibility: level.value,
      version: version.value.trim(),
      version_compatible: isVersionCompatible.checked || undefined,
    });
    const form = new FormData();
    form.append("target", JSON.stringify(target));
    form.append("labels", JSON.stringify(labelsOf(labels.value)));
    form.append("precision", precision.value);
    return files.appendTo(form);
  }

  const where = section(
    "Where the plan loads",
    note("The plan's header gives its backend and version. The rest must be stated, and is never guessed."),
    h(
      "div.fields",
      field("Platform", platform, "Such as linux-aarch64 for a Jetson"),
      field("Compute capabilities", capabilities, "Such as 8.7; or default, for TensorRT-RTX's default GPUs"),
      field("GPU model", gpu, "Classic TensorRT only, such as Orin"),
      field("Hardware compatibility", level, "Classic TensorRT only"),
      field("Multiprocessors", smCount, "Classic TensorRT only, if you know them"),
      field("CUDA", cuda, "Classic TensorRT only; the major version"),
      field("TensorRT version", version, "Needed only before TensorRT 10, such as 8.5.2.2"),
    ),
    h("label.row.tight", isVersionCompatible, "It was built to load in later versions of TensorRT"),
    h(
      "datalist",
      { id: "platforms" },
      PLATFORMS.map((value) => h("option", { value })),
    ),
  );
  const more = section(
    "For its record",
    h("div.fields", field("Precision", precision), field("Labels", labels, "name=value, one a line")),
    files.element,
  );
  return { element: h("fieldset.pair", { hidden: true, disabled: true }, where, more), body };
}

function archiveOutcome({ engines, alias, changed, warnings }) {
  const added = engines.filter(({ cached }) => !cached).length;
  const moved = alias && [
    " The alias ",
    h("a", { href: aliasLink(alias.name) }, alias.name),
    ` is at revision ${alias.revision}.`,
  ];
  const line = (record) => engineLine({ ...record, name: modelName(record) });
  return [
    success(
      changed ? `Imported ${counted(added, "new engine")}.` : "The cache had all of this archive already.",
      moved,
    ),
    warningsBox(warnings),
    section("Engines in the archive", engines.map(line)),
  ];
}
