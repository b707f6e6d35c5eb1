// Downloads files from the service. A plain link cannot send a token, so with a token the page fetches the file itself.

import { h } from "../ui/dom.js";
import { bytes } from "../ui/format.js";
import { action } from "../ui/widgets.js";
import { reaching, relative, request } from "./api.js";
import { token } from "./token.js";

const RELEASE_AFTER_MS = 60_000; // long enough for the browser to start saving the blob

// Returns a download button. `name` is the file name to use if the response gives none.
export function downloadButton(label, path, name, outlet) {
  return action(label, outlet, async (button) => {
    try {
      await download(path, name, (size) => (button.textContent = `${label} · ${bytes(size)}`));
    } finally {
      button.textContent = label;
    }
  });
}

async function download(path, fallbackName, onProgress) {
  // Without a token the browser can download the file itself. Fetch one byte first, to show any error on this page.
  const isProbe = !token();
  const response = await request(path, { cache: "no-store", headers: isProbe ? { Range: "bytes=0-0" } : {} });
  const name = response.headers.get("Content-Disposition")?.match(/filename="([^"]+)"/)?.[1] ?? fallbackName;
  if (isProbe) {
    await response.body.cancel();
    return token() ? download(path, name, onProgress) : save(relative(path), name);
  }
  let size = 0;
  const counter = new TransformStream({
    transform(chunk, stream) {
      onProgress((size += chunk.length));
      stream.enqueue(chunk);
    },
  });
  // Use a binary content type, or the browser would add .txt to the file name.
  const headers = { "Content-Type": "application/octet-stream" };
  const url = URL.createObjectURL(await reaching(new Response(response.body.pipeThrough(counter), { headers }).blob()));
  setTimeout(() => URL.revokeObjectURL(url), RELEASE_AFTER_MS);
  return save(url, name);
}

function save(href, name) {
  h("a", { href, download: name }).click();
}
