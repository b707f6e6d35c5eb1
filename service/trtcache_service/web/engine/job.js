// Shows a job's progress live, and redraws the page when the job's status changes.

import { getJson } from "../service/api.js";
import { events, repeat } from "../service/live.js";
import { fill, h } from "../ui/dom.js";
import { duration } from "../ui/format.js";
import { failureBox } from "../ui/problem.js";
import { section } from "../ui/widgets.js";

const STEPS = {
  load: "Loading the model",
  fold: "Folding constants",
  analyse: "Finding what TensorRT supports",
  calibrate: "Calibrating",
  lower: "Lowering the precision",
  check: "Checking the accuracy",
  repair: "Repairing the accuracy",
  parse: "Parsing in TensorRT",
  build: "Building",
  publish: "Publishing",
};

export function progressSection(record, { signal, reload }) {
  const steps = h("ol.steps", { "aria-label": "Steps so far" });
  const current = h("b", { role: "status" }, record.status === "queued" ? waiting(record) : "Starting");
  const phase = h("span.muted");
  const elapsed = h("span.muted.end");
  const bar = h("progress", { "aria-label": "Progress of this step" });
  const outlet = h("div.stack");

  function advance({ step, phase: name, fraction }) {
    if (steps.lastChild?.textContent !== step) {
      steps.append(h("li", step));
      current.textContent = STEPS[step] ?? step;
    }
    phase.textContent = [name, fraction > 0 && `${Math.floor(fraction * 100)}%`].filter(Boolean).join(" · ");
    if (fraction > 0) bar.value = fraction;
    else bar.removeAttribute("value");
  }

  async function follow() {
    for await (const [name, data] of events(record.links.events, signal)) {
      fill(outlet);
      if (name === "progress") advance(data);
      else if (name !== record.status) return reload();
      else fill(steps); // Each new connection sends the status and then replays every step, so clear the list.
    }
  }

  function tick() {
    const seconds = Math.max(Math.round((Date.now() - new Date(record.created_at)) / 1000), 0);
    elapsed.textContent = `${duration(seconds)} since it was accepted`;
  }

  // The stream has no event for a new place in the queue, so a queued job's record is polled.
  async function showPlace() {
    const latest = await getJson(record.links.self, signal);
    if (latest.status === "queued" && current.textContent !== waiting(latest)) current.textContent = waiting(latest);
  }

  let connections = 0;
  const showFailure = (error) => fill(outlet, failureBox(error));
  // Reconnect after two seconds, because a restart of the service ends the stream.
  repeat(signal, () => (connections++ ? 2 : 0), follow, showFailure);
  repeat(signal, () => 1, tick, showFailure);
  if (record.status === "queued") repeat(signal, () => 2, showPlace, showFailure);
  return section("Progress", h("p.row", current, phase, elapsed), bar, steps, outlet);
}

function waiting({ queue_position: place }) {
  const ahead = place > 1 ? `, at place ${place} in the queue` : ", next in the queue";
  return `Waiting for a free builder${place ? ahead : ""}`;
}
