// Rolls back, restores and deletes an alias. Each move is confirmed, and is refused if the alias has moved meanwhile.

import { sendJson } from "../service/api.js";
import { refusal, restrict } from "../service/rights.js";
import { confirmed } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { announce, success } from "../ui/notice.js";
import { action, field, warningsBox } from "../ui/widgets.js";
import { engineLines, entriesOf, isDeleted } from "./engines.js";
import { aliasPath, liveRevision, previewContent, previewOf } from "./preview.js";

const MAX_MESSAGE_LENGTH = 1000;

// Returns the header that makes a move fail if someone else has changed the alias since it was loaded.
export function ifUnchanged(alias) {
  return liveRevision(alias) ? { "If-Match": `"${alias.revision}"` } : { "If-None-Match": "*" };
}

export const isConflict = (error) => error.members?.code === "precondition_failed";

export function conflictBox(name) {
  const text = `Someone else changed ${name} first, so your change was not made. The page now shows the alias as it is.`;
  return h("p.box.warning", { role: "alert" }, text);
}

export function messageField(suggestion) {
  const input = h("input", { value: suggestion, maxlength: MAX_MESSAGE_LENGTH, autocomplete: "off" });
  return {
    element: field("Message", input, "Why the alias moves. Its history keeps this."),
    read: () => input.value.trim(),
  };
}

export function movedBoxes(alias) {
  return [success(`${alias.name} is now at revision ${alias.revision}.`), warningsBox(alias.warnings)];
}

// Returns a button that makes a new revision with the engines of an earlier one.
export function rollBackButton(alias, earlier, outlet, page) {
  const verb = isDeleted(alias) ? "Restore" : "Roll back";
  const button = moveButton(`${verb}…`, alias, outlet, page, async () => {
    const preview = await previewOf(alias, entriesOf(earlier), page.signal).catch((error) => {
      if (error.members?.code === "not_found") error.members.detail = lostEngine(earlier, error);
      throw error;
    });
    const message = messageField(`Back to revision ${earlier.revision}`);
    const question = `${verb} ${alias.name} to revision ${earlier.revision}?`;
    if (!(await confirmed(question, verb, previewContent(preview), message.element))) return null;
    const query = new URLSearchParams({ to: earlier.revision, message: message.read() });
    const path = `${aliasPath(alias.name)}/rollback?${query}`;
    return movedBoxes(await sendJson("POST", path, null, { headers: ifUnchanged(alias) }));
  });
  return restrict(button, refusal("build", alias.name));
}

const lostEngine = ({ revision }, error) =>
  `An engine of revision ${revision} was deleted or evicted. ${error.message}`;

export function deleteButton(alias, outlet, page) {
  const button = moveButton("Delete…", alias, outlet, page, async () => {
    const message = messageField();
    const effect = h(
      "p",
      "Nodes will no longer get these engines by this name. Its history stays, so it can be restored.",
    );
    if (!(await confirmed(`Delete ${alias.name}?`, "Delete", effect, engineLines(alias), message.element))) return null;
    const path = `${aliasPath(alias.name)}?${new URLSearchParams({ message: message.read() })}`;
    await sendJson("DELETE", path, null, { headers: ifUnchanged(alias) });
    return success(`Deleted ${alias.name}.`);
  });
  return restrict(button, refusal("admin", alias.name));
}

// `move` resolves to the notice to show once the view is redrawn, or to null if the user has declined.
function moveButton(label, alias, outlet, page, move) {
  return action(label, outlet, async () => {
    const notice = await move().catch((error) => (isConflict(error) ? conflictBox(alias.name) : Promise.reject(error)));
    if (!notice) return;
    announce(notice);
    page.reload();
  });
}
