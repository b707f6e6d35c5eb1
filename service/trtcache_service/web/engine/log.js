// Shows the build log. It refreshes while the job runs, and keeps the reader's scroll position.

import { getText } from "../service/api.js";
import { downloadButton } from "../service/download.js";
import { repeat } from "../service/live.js";
import { fill, h } from "../ui/dom.js";
import { count, isActive } from "../ui/format.js";
import { failureBox } from "../ui/problem.js";
import { searchBox, searcher } from "../ui/table.js";

const MOST_MESSAGES = 1000;
const LONGEST_MESSAGE = 4000; // A single message can list every layer of the engine.
const CHARACTERS_A_SECOND = 1e6; // The log can only be fetched whole, so a longer log is polled less often.

export function logView(record, signal) {
  const lines = h("pre.log", { tabindex: 0, role: "group", "aria-label": "Messages" });
  const search = searchBox("Search the log", () => draw());
  const position = h("span.muted");
  const outlet = h("div.stack");
  let text = null;
  let matching = () => [];

  function draw() {
    const isAtEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 20;
    const found = matching(search.value);
    fill(lines, found.slice(-MOST_MESSAGES).map(message));
    position.textContent =
      found.length > MOST_MESSAGES ? `The last ${count(MOST_MESSAGES)} of ${count(found.length)} messages` : "";
    if (isAtEnd) requestAnimationFrame(() => (lines.scrollTop = lines.scrollHeight));
  }

  async function load() {
    const latest = await getText(record.links.log, signal);
    fill(outlet);
    if (latest === text) return;
    text = latest;
    const messages = text.split(/\n(?! {4})/).filter(Boolean); // The continuation lines of a message are indented.
    matching = searcher(messages, (it) => it);
    draw();
  }

  const showFailure = (error) => fill(outlet, failureBox(error));
  if (record.status !== "queued") load().catch(showFailure);
  if (record.status === "building")
    repeat(signal, () => 1 + (text?.length ?? 0) / CHARACTERS_A_SECOND, load, showFailure);
  const download = !isActive(record) && downloadButton("Download log", record.links.log, "build.log", outlet);
  return h("div.stack", h("div.row", search, h("span.row.end", position, download)), outlet, lines);
}

function message(text) {
  const [, clock, level, rest = text] = text.match(/^[\d-]+T([\d:.]+)\S* ([A-Z]+) (.*)$/s) ?? [];
  const cut = rest.length > LONGEST_MESSAGE && h("span.muted", " … the download has the rest");
  const prefix = clock && [h("span.muted", { title: "UTC" }, `${clock} `), level !== "INFO" && `${level} `];
  return h("div", { "data-level": level }, prefix, rest.slice(0, LONGEST_MESSAGE), cut);
}
