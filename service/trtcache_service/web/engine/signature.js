// Says whether an engine or a revision is signed, and offers its attestation. The page does not check the signature,
// because only a node with a trusted key can.

import { request } from "../service/api.js";
import { downloadButton } from "../service/download.js";
import { refusal, restrict, rights } from "../service/rights.js";
import { confirmed } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { announce, success } from "../ui/notice.js";
import { action } from "../ui/widgets.js";

const CHECKED_BY_NODES = "It has an attestation. Nodes check it against the keys that they trust.";

export function signedMark(path, fileName, outlet) {
  const mark = h("b.fine", { title: CHECKED_BY_NODES }, "Signed");
  return h("span.row", mark, downloadButton("Attestation", path, `${fileName}.sigstore.json`, outlet));
}

export const unsignedMark = (button) => h("span.row", h("span.muted", "Not signed"), button);

// Returns a button that signs `subject` at `path`, or false if the service has no signing key.
export function signButton(subject, path, alias, outlet, page) {
  const meaning = h("p", "Nodes that trust the service's key will run it. Sign only what you know the origin of.");
  const button = action("Sign…", outlet, async () => {
    if (!(await confirmed(`Sign ${subject}?`, "Sign", meaning))) return;
    await request(`${path}/sign`, { method: "POST" });
    announce(success(`Signed ${subject}.`));
    page.reload();
  });
  return rights().can_sign && restrict(button, refusal("admin", alias));
}
