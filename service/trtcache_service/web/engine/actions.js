// The buttons that download, pin, alias, cancel and delete an engine.

import { request } from "../service/api.js";
import { downloadButton } from "../service/download.js";
import { fill, h } from "../ui/dom.js";
import { isActive, shortKey } from "../ui/format.js";
import { failureBox } from "../ui/problem.js";
import { action, field } from "../ui/widgets.js";
import { aliasPath, ifUnchanged } from "../views/aliases.js";

export function actions(record, aliases, outlet, page) {
  const { key, links } = record;
  const download = (label, path, name) => path && downloadButton(label, path, name, outlet);
  const engine = download("Download engine", links.blob, `${key}.engine`);
  const exported = (format) => links.blob && `${links.self}/export?format=${format}`;
  engine?.classList.add("primary");

  const pin = action(record.pinned ? "Unpin" : "Pin", outlet, async () => {
    await request(`${links.self}/pin`, { method: record.pinned ? "DELETE" : "PUT" });
    page.reload();
  });
  const cancel = action("Cancel build", outlet, async () => {
    if (!confirm("Cancel this build for all who wait for it?")) return;
    await request(`${links.self}/cancel`, { method: "POST" });
    page.reload();
  });
  const remove = action("Delete", outlet, async () => {
    if (!confirm(`Delete ${shortKey(key)}?`)) return;
    await request(links.self, { method: "DELETE" });
    location.hash = "#/";
  });
  const name = action("Alias…", outlet, () =>
    fill(outlet, aliasForm(record, aliases, page))
      .querySelector("input")
      .focus(),
  );

  const isKept = record.status === "ready" && record.engine?.kept !== false;
  return h(
    "div.row.end",
    engine,
    download("Info JSON", links.info, `engine_info_${key}.json`),
    download("Export for Triton", record.target.backend === "tensorrt" && exported("triton"), `${key}.tar`),
    download("Export for ONNX Runtime", exported("ort"), `${key}.tar`),
    download("ONNX as built", links.model, "model.onnx"),
    download("Its external data", links.model_data, "model.onnx.data"),
    isKept && record.engine && name,
    (isKept || isActive(record) || record.pinned) && pin,
    isActive(record) ? cancel : remove,
  );
}

function aliasForm(record, aliases, page) {
  const input = h("input", { required: true, list: "alias-names", placeholder: "detector:prod", spellcheck: "false" });
  const outlet = h("div.stack");

  async function point(name) {
    const alias = aliases.find((it) => it.name === name);
    const others = (alias?.engines ?? []).filter(
      ({ target }) => JSON.stringify(target) !== JSON.stringify(record.target),
    );
    await request(aliasPath(name), {
      method: "PUT",
      headers: { "Content-Type": "application/json", ...(alias ? ifUnchanged(alias) : { "If-None-Match": "*" }) },
      body: JSON.stringify({ keys: [...others.map(({ key }) => key), record.key] }),
    });
    page.reload();
  }

  function onsubmit(event) {
    event.preventDefault();
    point(input.value.trim().toLowerCase()).catch((error) => fill(outlet, failureBox(error)));
  }

  return h(
    "form.card",
    { onsubmit },
    field("Alias", input, "It gets this engine for this target. Its engines for other targets stay."),
    h(
      "datalist",
      { id: "alias-names" },
      aliases.map(({ name }) => h("option", { value: name })),
    ),
    h("div.row", h("button.primary", "Point it here")),
    outlet,
  );
}
