// Live updates from the service, by server-sent events and by polling.

import { reaching, request } from "./api.js";

// Yields [name, data] for each server-sent event. It uses fetch because EventSource cannot send a token.
export async function* events(path, signal) {
  const response = await request(path, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reaching(reader.read());
    if (done) return;
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const event = block.match(/^event: (\w+)\ndata: (.*)$/s); // Other blocks are keep-alive messages.
      if (event) yield [event[1], JSON.parse(event[2])];
    }
  }
}

// Runs `work` every `seconds()` seconds while the tab is visible, until `signal` aborts. It continues after a temporary
// failure, such as a restart of the service.
export async function repeat(signal, seconds, work, onFailure) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, seconds() * 1000));
    if (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
    if (signal.aborted) return;
    try {
      await work();
    } catch (error) {
      if (error.name === "AbortError") continue;
      onFailure(error);
      if (!error.members?.retryable) return;
    }
  }
}
