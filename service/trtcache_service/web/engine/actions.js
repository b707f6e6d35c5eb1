// The buttons that download, alias, rebuild, pin, cancel and delete an engine.

import { getJson, request } from "../service/api.js";
import { downloadButton } from "../service/download.js";
import { refusal, restrict } from "../service/rights.js";
import { confirmed } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { isActive, isOnlyPart, modelName, shortKey } from "../ui/format.js";
import { announce, success } from "../ui/notice.js";
import { problemBox } from "../ui/problem.js";
import { action, closeButton, primary, reveal, section, viewButton } from "../ui/widgets.js";
import { rebuildForm } from "./rebuild.js";
import { whyNoRebuild } from "./source.js";

export function actions(record, outlet, page) {
  const { key, links } = record;
  const isKept = record.status === "ready" && record.engine?.kept !== false;
  const isWhole = !isOnlyPart(record);

  async function setPin(pinned, method) {
    await request(`/engines/${pinned}/pin`, { method });
    page.reload();
  }

  // Sends a request that a pin can stop, and then offers to remove the pin. It may be the pin of the part's model.
  async function unlessPinned(path, method, then) {
    try {
      await request(path, { method });
      then();
    } catch (error) {
      if (error.members?.remedy !== "unpin") throw error;
      const pinned = error.members.key;
      const unpin = action(`Unpin ${shortKey(pinned)}`, outlet, () => setPin(pinned, "DELETE"));
      reveal(outlet, problemBox(error.members, h("div.row", unpin)));
    }
  }

  const pin = action(record.pinned ? "Unpin" : "Pin", outlet, () => setPin(key, record.pinned ? "DELETE" : "PUT"));
  const cancel = action("Cancel build", outlet, async () => {
    if (!(await confirmed("Cancel this build for all who wait for it?", "Cancel build"))) return;
    await unlessPinned(`${links.self}/cancel`, "POST", page.reload);
  });
  const remove = action("Delete", outlet, async () => {
    const subject = `${modelName(record)} ${shortKey(key)}`;
    const { items: revisions } = await getJson(`${links.self}/revisions`, page.signal);
    if (!(await confirmed(`Delete ${subject}?`, "Delete", losses(record, revisions)))) return;
    await unlessPinned(links.self, "DELETE", () => {
      announce(success(`Deleted ${subject}.`));
      location.hash = "#/";
    });
  });
  const rebuild = action("Rebuild…", outlet, async () =>
    reveal(outlet, await rebuildForm(record, page, closeButton(outlet, rebuild)))
      .querySelector("select")
      .focus(),
  );
  const download = () =>
    downloadButton(isWhole ? "Download engine" : "Download this part", links.blob, `${key}.engine`, outlet);
  const hasFailed = ["failed", "cancelled"].includes(record.status);
  const edit = viewButton(hasFailed ? "Edit and try again" : "Edit and build…", `#/build?from=${key}`);

  return h(
    "div.row.end",
    links.blob && (isWhole ? primary(download()) : download()),
    isKept && isWhole && restrict(viewButton("Alias or promote…", `#/move?add=${key}`), refusal("build")),
    isKept && isWhole && restrict(rebuild, refusal("build") ?? whyNoRebuild(record)),
    isWhole && record.source?.model && restrict(hasFailed ? primary(edit) : edit, refusal("build")),
    (isKept || isActive(record) || record.pinned) && restrict(pin, refusal(record.pinned ? "admin" : "build")),
    restrict(isActive(record) ? cancel : remove, refusal("admin")),
  );
}

// Warns of the rollbacks and the partitioned models that need an engine.
function losses(record, revisions) {
  const texts = [
    ...revisions.map(
      ({ alias, revision }) => `Revision ${revision} of ${alias} needs it. A rollback to that would fail.`,
    ),
    ...(record.part_of ?? []).map(({ key, name, index }) => `It is part ${index} of ${name ?? shortKey(key)}.`),
    record.source?.imported && "It was imported, so the cache cannot build it again.",
  ].filter(Boolean);
  const items = texts.map((text) => h("li", text));
  return items.length > 0 && h("ul.box.warning", { "aria-label": "Warnings" }, items);
}

export function downloadsSection(record) {
  const { key, links } = record;
  const outlet = h("div.stack");
  const download = (label, path, name) => path && downloadButton(label, path, name, outlet);
  const isExportable = (links.blob || (record.parts && record.status === "ready")) && !isOnlyPart(record);
  const exported = (format) => isExportable && `${links.self}/export?format=${format}`;
  const buttons = [
    download("Info JSON", links.info, `engine_info_${key}.json`),
    download(
      "Export for Triton",
      links.blob && record.target.backend === "tensorrt" && exported("triton"),
      `${key}.tar`,
    ),
    download("Export for ONNX Runtime", (links.info || !record.source?.imported) && exported("ort"), `${key}.tar`),
    download("Export OCI archive", exported("oci"), `${key}.tar`),
    download("ONNX as built", links.model, "model.onnx"),
    download("Its external data", links.model_data, "model.onnx.data"),
  ].filter(Boolean);
  return buttons.length > 0 && section("Downloads", h("div.row", buttons), outlet);
}
