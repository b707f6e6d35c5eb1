// The page that makes an alias's next revision. It shows what each kind of node would get, and then promotes or sets.

import { draftEditor } from "../alias/draft.js";
import { bodyOf } from "../alias/engines.js";
import { conflictBox, ifUnchanged, isConflict, messageField, movedBoxes } from "../alias/moves.js";
import { aliasPath, isUnchanged, liveRevision, previewContent, previewOf } from "../alias/preview.js";
import { promotionFields, refusalBox } from "../alias/promotion.js";
import { comparisonFigures } from "../engine/outputs.js";
import { progressPanel } from "../form/sending.js";
import { invalid } from "../form/values.js";
import { getJson, sendJson } from "../service/api.js";
import { refusal, refusalNotes, restrict } from "../service/rights.js";
import { confirmed } from "../ui/dialog.js";
import { fill, h } from "../ui/dom.js";
import { aliasLink } from "../ui/format.js";
import { announce } from "../ui/notice.js";
import { failureBox } from "../ui/problem.js";
import { action, actionForm, field, note, primary, reveal, section } from "../ui/widgets.js";

const TYPING_PAUSE_MS = 300;

// `?alias=NAME` names the alias, and `?add=KEY` an engine to add to it.
export async function moveView({ signal, query }) {
  const loadAliases = async () => (await getJson("/aliases", signal)).items;
  const key = query.get("add");
  let [aliases, record] = await Promise.all([
    loadAliases(),
    key && getJson(`/engines/${encodeURIComponent(key)}`, signal),
  ]);

  const attributes = { list: "alias-names", placeholder: "detector:prod", spellcheck: "false", autocapitalize: "none" };
  const name = h("input", { ...attributes, value: query.get("alias"), oninput: nameChanged });
  const state = h("p.muted", { role: "status" });
  const effect = h("div.stack");
  const outlet = h("div.stack");
  const notes = h("div.refusals");
  const draft = draftEditor(signal, draftChanged);
  const promotion = promotionFields();
  const message = messageField();
  let alias = { engines: [] };
  let preview = null; // This is the preview of the present draft, or null while the draft has none.
  let obstacle = null; // This says why the draft has no preview.
  let edits = new AbortController(); // A change of the draft aborts its preview, and any promotion that is waiting.
  let timer;

  function nameChanged() {
    draftChanged({ isSettled: false });
    clearTimeout(timer);
    timer = setTimeout(chooseAlias, TYPING_PAUSE_MS);
  }

  function chooseAlias() {
    timer = null;
    const typed = name.value.trim().toLowerCase();
    alias = aliases.find((it) => it.name === typed) ?? { name: typed, engines: [] };
    const link = h("a", { href: aliasLink(typed) }, typed);
    fill(state, typed && (alias.revision ? [link, ` is at revision ${alias.revision}.`] : "This will be a new alias."));
    return draft.reset(alias);
  }

  function draftChanged({ isSettled }) {
    edits.abort();
    edits = new AbortController();
    [preview, obstacle] = [null, null];
    effect.ariaBusy = "true";
    if (outlet.querySelector(".problem")) fill(outlet);
    if (isSettled && !timer) showEffect(AbortSignal.any([signal, edits.signal]));
    showButtons();
  }

  async function showEffect(until) {
    const entries = draft.kept();
    try {
      obstacle = alias.name ? (entries.length ? refusal("build") : "Choose an engine.") : "Name the alias.";
      if (new Set(entries.map(({ member }) => !member)).size > 1) {
        throw invalid("Name a member for every ticked engine, or for none of them.");
      }
      const answer = obstacle ? null : await previewOf(alias, entries, until);
      if (until.aborted) return;
      preview = answer;
      fill(effect, preview ? previewContent(preview) : note(obstacle));
    } catch (error) {
      if (until.aborted) return;
      if (isConflict(error)) return reloadAlias().catch((failure) => fill(effect, failureBox(failure)));
      obstacle = "Correct the error above.";
      fill(effect, failureBox(error));
    }
    effect.ariaBusy = null;
    showButtons();
  }

  async function reloadAlias() {
    aliases = await loadAliases();
    await chooseAlias();
    reveal(outlet, conflictBox(alias.name));
  }

  function showButtons() {
    const isLive = Boolean(liveRevision(alias));
    const members = [...new Set(draft.kept().flatMap(({ isNew, member }) => (isNew ? [member] : [])))];
    const isSame = preview?.nodes.every(isUnchanged) && members.length === 0 && "No node would get another engine.";
    const reason = refusal("build", alias.name) ?? obstacle ?? (preview ? isSame : "The preview is loading.");
    promotion.element.hidden = promote.hidden = !isLive || members.length === 0;
    promotion.askFor(members);
    set.textContent = !isLive ? "Create alias" : promote.hidden ? "Move…" : "Move without a check…";
    set.classList.toggle("primary", promote.hidden);
    for (const button of [promote, set]) restrict(button, reason);
    // A note that came and went with each preview would move the buttons under the pointer.
    if (preview || obstacle) refusalNotes(buttons, notes);
  }

  const body = () => ({ ...bodyOf(draft.kept()), message: message.read() });

  async function move(send) {
    try {
      const { alias: moved, comparisons } = await send();
      announce(
        movedBoxes(moved),
        comparisons.length > 0 && section("The check passed", comparisons.map(comparisonFigures)),
      );
      location.hash = aliasLink(moved.name);
    } catch (error) {
      if (isConflict(error)) await reloadAlias();
      else reveal(outlet, refusalBox(error));
    }
  }

  const promote = action("Check and promote", outlet, async () => {
    if (!form.reportValidity()) return;
    const openPanel = () => progressPanel(outlet, AbortSignal.any([signal, edits.signal]));
    await move(() => promotion.promote(alias, body(), openPanel));
  });
  const set = action("Move", outlet, async () => {
    edits.abort();
    edits = new AbortController();
    if (liveRevision(alias) && !(await confirmed(`Move ${alias.name}?`, "Move", previewContent(preview)))) return;
    const put = () => sendJson("PUT", aliasPath(alias.name), body(), { headers: ifUnchanged(alias) });
    await move(async () => ({ alias: await put(), comparisons: [] }));
  });

  const buttons = h("div.row", primary(promote), set);
  const names = aliases.map((it) => h("option", { value: it.name }));
  const form = actionForm(
    "form.page",
    null,
    h("h1", "Set or promote an alias"),
    h(
      "div.card",
      h("div.pair", field("Alias", name), message.element),
      h("datalist", { id: "alias-names" }, names),
      state,
    ),
    section("Engines", draft.element),
    section("What nodes get", effect),
    promotion.element,
    buttons,
    notes,
    outlet,
  );
  if (record) await draft.add(record);
  await chooseAlias();
  return form;
}
