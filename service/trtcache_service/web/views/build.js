// The build page, with the form that uploads a model and requests its engine.

import { missSection } from "../engine/miss.js";
import { fileFields } from "../form/files.js";
import { optionFields } from "../form/options.js";
import { progressPanel } from "../form/sending.js";
import { getJson } from "../service/api.js";
import { refusal, refusalNotes, restrict } from "../service/rights.js";
import { fill, h } from "../ui/dom.js";
import { indented, shortKey } from "../ui/format.js";
import { announce } from "../ui/notice.js";
import { failureBox, problemBox } from "../ui/problem.js";
import { keyLink, reveal, section, warningsBox } from "../ui/widgets.js";
import { showPosted } from "./engine.js";

const FILES = [
  { name: "model", label: "Model", hint: "ONNX", required: true },
  {
    name: "external_data",
    label: "External data",
    hint: "The weight files that the model names, if it has any",
    multiple: true,
  },
  {
    name: "calibration_data",
    label: "Calibration data",
    hint: ".npy, .npz, or a zip of those or of images; for quantizing and the accuracy check",
  },
  { name: "validation_data", label: "Validation data", hint: "Accuracy is checked on this, if it is given" },
  {
    name: "calibration_table",
    label: "Calibration table",
    hint: "Scales for INT8 or FP8, in place of calibration data",
  },
  {
    name: "reference_model",
    label: "Reference model",
    hint: "The float model to check an already quantized model against",
  },
];

// The form is kept between visits, so that its files and options stay filled in and an upload continues.
let form = null;

// With `?from=KEY`, the form starts from the request of that engine or job.
export async function buildView({ signal, query }) {
  const from = query.get("from");
  const newForm = async () => buildForm((await getJson("/targets", signal)).items);
  if (from && form?.lastKey() !== from) {
    const [{ source, labels }, fresh] = await Promise.all([
      getJson(`/engines/${encodeURIComponent(from)}`, signal),
      newForm(),
    ]);
    form = fresh;
    if (source) {
      form.load(source.options, labels);
      announce(filesToChoose(from, source));
    }
  }
  form ??= await newForm();
  if (from) history.replaceState(null, "", "#/build"); // Otherwise coming back here would undo the user's changes.
  form.applyRights();
  return form.element;
}

function filesToChoose(key, source) {
  const nameOf = (part) => (part === "model" ? source.name : source.file_names[part]);
  const names = FILES.filter(({ name }) => typeof source[name] === "string").map(({ name, label }) =>
    nameOf(name) ? `${label} (${nameOf(name)})` : label,
  );
  const weights = Object.keys(source.external_data);
  if (weights.length) names.push(`External data (${weights.join(", ")})`);
  const text = `These are the options of ${shortKey(key)}. Choose the files again: ${names.join(", ")}.`;
  return h("p.box", { role: "status" }, text);
}

function buildForm(targets) {
  const preview = h("pre", { "aria-label": "Options as they are sent", role: "group" });
  const outlet = h("div.stack");
  const notes = h("div.refusals");
  const files = fileFields(FILES);
  const options = optionFields(targets, optionsChanged);
  const buttons = [
    h("button.primary", { value: "build" }, "Build"),
    h("button", { value: "ask" }, "Ask without building"),
  ];
  let sending = null; // While a request is being sent, this can abort it.
  let lastKey = null; // This is the key that the present files and options were last sent under.

  function showOptions() {
    try {
      preview.textContent = indented(options.read());
    } catch (error) {
      fill(preview, h("span.bad", error.message));
    }
  }

  // An answer is about one request, so it goes when the options change. An error stays while the user corrects them.
  function optionsChanged() {
    lastKey = null;
    outlet.querySelector(".outcome")?.remove();
    showOptions();
  }

  function onchange({ target }) {
    if (target.name === "model") {
      sending?.abort();
      options.profile.forgetAsked();
    }
    if (target.type === "file" && !sending) fill(outlet);
    optionsChanged();
  }

  function applyRights() {
    for (const button of buttons) {
      restrict(button, refusal("build"));
      if (sending) button.ariaDisabled = "true";
    }
    refusalNotes(element, notes);
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (buttons[0].ariaDisabled) return;
    sending = new AbortController();
    applyRights();
    try {
      await send(event.submitter?.value === "ask");
    } catch (error) {
      if (error.members?.code === "profile_required") askForRanges(error.members);
      else reveal(outlet, failureBox(error));
    }
    sending = null;
    applyRights();
  }

  async function send(isDryRun) {
    const body = new FormData();
    body.append("options", JSON.stringify(options.read()));
    await files.appendTo(body);
    const record = await progressPanel(outlet, sending.signal).send(`/engines?dry_run=${isDryRun}`, body);
    lastKey = record.key;
    const follows = !isDryRun && element.isConnected; // Do not navigate if the user left this page during the upload.
    reveal(outlet, !follows && outcome(record));
    if (follows) showPosted(record);
  }

  // The error ends with options to paste into a request. The rows take the place of that ending.
  function askForRanges(problem) {
    options.profile.ask(problem);
    const cause = problem.detail.split(" Shapes are never guessed.")[0];
    const remedy =
      "Fill in the rows under “Profile”, or give a single size to fix a dimension. Only a batch has suggested values. " +
      "Any profiles in the JSON field win over the rows for inputs.";
    fill(outlet, problemBox({ code: problem.code, detail: `${cause} ${remedy}` }));
    options.profile.focus();
  }

  function load(given, labels) {
    options.load(given, labels);
    showOptions();
  }

  const element = h(
    "form.page",
    { onsubmit, oninput: optionsChanged, onchange },
    h("h1", "Build an engine"),
    h("div.pair", section("Files", files.element), section("Options", options.general)),
    h("div.card", h("div.pair", options.more, h("div.field", h("span", "Options as they are sent"), preview))),
    section("Profile", options.profile.element),
    h("div.row", buttons),
    notes,
    outlet,
  );
  showOptions();
  return { element, load, applyRights, lastKey: () => lastKey };
}

function outcome(record) {
  const { status, key } = record;
  const text =
    status === "absent"
      ? ["Not in the cache. Its key would be ", h("code.digest", key)]
      : [status === "ready" ? "In the cache: " : "Being built: ", keyLink(key)];
  return h(
    "div.stack.outcome",
    h("p.box", { role: "status" }, text),
    warningsBox(record.warnings),
    status === "absent" && missSection(record),
  );
}
