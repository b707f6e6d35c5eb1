// Carries the result of an action to the top of the next view that is drawn.

import { h } from "./dom.js";

let pending = null;

export function announce(...content) {
  pending = h("div.stack.notice", { tabindex: -1 }, content);
}

export function takeNotice() {
  const notice = pending;
  pending = null;
  return notice;
}

export const success = (...content) => h("p.box.good", { role: "status" }, content);
