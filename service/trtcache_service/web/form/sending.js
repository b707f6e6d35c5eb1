// Shows the progress of an upload, or of a wait for the service, with a button that stops it.

import { upload } from "../service/api.js";
import { h } from "../ui/dom.js";
import { bytes } from "../ui/format.js";
import { reveal } from "../ui/widgets.js";
import { readable } from "./files.js";

// Fills `outlet` with a progress bar. The result's `signal` aborts when the user presses Stop or `outer` aborts.
export function progressPanel(outlet, outer) {
  const stop = new AbortController();
  const signal = AbortSignal.any([stop.signal, outer]);
  const bar = h("progress", { "aria-label": "Progress" });
  const text = h("span");
  const cancel = h("button.end", { type: "button", onclick: () => stop.abort() }, "Stop");
  reveal(outlet, h("div.card", h("div.row", text, cancel), bar));

  function say(words, fraction) {
    text.textContent = words;
    if (fraction < 1) bar.value = fraction;
    else bar.removeAttribute("value");
  }

  function send(path, body) {
    say("Uploading");
    return upload(path, body, signal, (sent, total) => {
      const isSent = sent >= total;
      const words = isSent
        ? `Sent ${bytes(total)}; the service is checking it`
        : `Uploading: ${bytes(sent)} of ${bytes(total)}`;
      say(words, sent / total);
    });
  }

  // The service hashes the file, because a browser can hash only a file that fits in memory, and only over HTTPS.
  const sendBlob = async (file) => (await send("/blobs", await readable(file))).digest;
  return { signal, stop: () => stop.abort(), say, send, sendBlob };
}
