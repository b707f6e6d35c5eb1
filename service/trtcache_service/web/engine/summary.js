// Shows an engine's basic facts, including the TensorRT version and GPUs that can load it.

import { h } from "../ui/dom.js";
import { bytes, duration, hardware, library } from "../ui/format.js";
import { facts, listLink, section, time } from "../ui/widgets.js";

const whole = (digest) => h("code.digest", digest);

export function summarySection(record, info) {
  const { engine, target } = record;
  const sameGraph = h(
    "a.key",
    { href: listLink({ q: record.graph_hash }), title: "The engines of this graph" },
    record.graph_hash,
  );
  const list = facts(
    ["Key", whole(record.key)],
    !record.source?.imported && ["Graph", sameGraph],
    engine && ["SHA-256", whole(engine.sha256)],
    ["Loads in", `${library(target)} on ${target.platform}${target.cuda ? `, CUDA ${target.cuda}` : ""}`],
    ["GPUs", hardware(record) + (target.sm_count ? `, ${target.sm_count} SMs` : "")],
    engine && [
      "Size",
      [bytes(engine.size), !engine.kept && " · not kept: it can be downloaded for ten minutes after the build"],
    ],
    record.build_seconds == null || record.source?.imported
      ? [record.source?.imported ? "Imported" : "Accepted", time(record.created_at)]
      : ["Built", [time(record.created_at), ` in ${duration(record.build_seconds)}`]],
  );
  // A failure to load the engine info is ignored here, because the layers section reports it.
  info?.then(
    ({ trtcache }) => list.append(...builtWith(trtcache).children),
    () => {},
  );
  return section("Engine", list);
}

// The info of an imported engine lacks these members.
function builtWith({ memory = {}, plugins = [], options }) {
  const used = Object.entries(memory).filter(([, size]) => size > 0);
  const sizes = used.map(([name, size]) => `${name.replace(/_bytes$/, "").replaceAll("_", " ")} ${bytes(size)}`);
  const isSet = (value) => value !== null && value !== false && !['""', "{}", "[]"].includes(JSON.stringify(value));
  const setting = ([name, value]) => (value === true ? name : `${name} ${JSON.stringify(value)}`);
  return facts(
    sizes.length > 0 && ["Memory", sizes.join(" · ")],
    options?.builder && [
      "Builder",
      Object.entries(options.builder)
        .filter(([, value]) => isSet(value))
        .map(setting)
        .join(" · "),
    ],
    plugins.length > 0 && ["Plugins", plugins.map((plugin) => plugin.name).join(", ")],
  );
}
