// The build page, with the form that uploads a model and requests its engine.

import { missSection } from "../engine/miss.js";
import { fileFields } from "../form/files.js";
import { optionFields } from "../form/options.js";
import { getJson, upload } from "../service/api.js";
import { fill, h } from "../ui/dom.js";
import { bytes, indented } from "../ui/format.js";
import { failureBox, problemBox } from "../ui/problem.js";
import { action, keyLink, section, warningsBox } from "../ui/widgets.js";
import { showPosted } from "./engine.js";

// The form is kept between visits, so that its files and options stay filled in and an upload continues.
let form = null;

export async function buildView({ signal }) {
  form ??= buildForm((await getJson("/targets", signal)).items);
  return form;
}

function buildForm(targets) {
  const preview = h("pre", { "aria-label": "Options as they are sent", role: "group" });
  const outlet = h("div.stack");
  const files = fileFields(showOptions);
  const options = optionFields(targets, showOptions);
  const buttons = [
    h("button.primary", { value: "build" }, "Build"),
    h("button", { value: "ask" }, "Ask without building"),
  ];

  function showOptions() {
    try {
      preview.textContent = indented(options.read(files.modelName()));
    } catch (error) {
      fill(preview, h("span.bad", error.message));
    }
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (buttons[0].ariaDisabled) return;
    const isDryRun = event.submitter?.value === "ask";
    for (const button of buttons) button.ariaDisabled = "true";
    try {
      const record = await send(await files.body(options.read(files.modelName())), isDryRun, outlet);
      const follows = !isDryRun && element.isConnected; // Do not navigate if the user left this page during the upload.
      fill(outlet, !follows && outcome(record));
      if (follows) showPosted(record);
    } catch (error) {
      fill(outlet, error.members?.code === "profile_required" ? profileOffer(error.members) : failureBox(error));
    }
    for (const button of buttons) button.ariaDisabled = null;
    outlet.scrollIntoView({ block: "nearest" });
  }

  function profileOffer(problem) {
    const use = action("Use the suggested profile", outlet, () => options.useProfiles(problem.example.profiles));
    return problemBox(problem, h("p.row", use, "Then put in the sizes that you need."));
  }

  const element = h(
    "form.page",
    { onsubmit, oninput: showOptions, onchange: showOptions },
    h("h1", "Build an engine"),
    h("div.pair", section("Files", files.element), section("Options", options.general)),
    section("Profile", options.profile),
    h("div.card", h("div.pair", options.more, h("div.field", h("span", "Options as they are sent"), preview))),
    h("div.row", buttons),
    outlet,
  );
  showOptions();
  return element;
}

function send(body, isDryRun, outlet) {
  const stop = new AbortController();
  const bar = h("progress", { "aria-label": "Upload" });
  const text = h("span", "Uploading");
  const cancel = h("button.end", { type: "button", onclick: () => stop.abort() }, "Stop");
  fill(outlet, h("div.card", h("div.row", text, cancel), bar)).scrollIntoView({ block: "nearest" });
  return upload(`/engines?dry_run=${isDryRun}`, body, stop.signal, (sent, total) => {
    text.textContent =
      sent < total
        ? `Uploading: ${bytes(sent)} of ${bytes(total)}`
        : `Sent ${bytes(total)}; the service is checking the model`;
    if (sent < total) bar.value = sent / total;
    else bar.removeAttribute("value");
  });
}

function outcome(record) {
  const { status, key } = record;
  const text =
    status === "absent"
      ? ["Not in the cache. Its key would be ", h("code.digest", key)]
      : [status === "ready" ? "In the cache: " : "Being built: ", keyLink(key)];
  return [
    h("p.box", { role: "status" }, text),
    warningsBox(record.warnings),
    status === "absent" && missSection(record),
  ];
}
