// Routes by the URL's fragment, so that every view has a link while the server serves a single page.

import { loadRights, rights } from "./service/rights.js";
import { askForToken, forgetToken, token } from "./service/token.js";
import { fill, h } from "./ui/dom.js";
import { takeNotice } from "./ui/notice.js";
import { failureBox } from "./ui/problem.js";
import { aliasView } from "./views/alias.js";
import { aliasesView } from "./views/aliases.js";
import { buildView } from "./views/build.js";
import { compareView } from "./views/compare.js";
import { engineView } from "./views/engine.js";
import { enginesView } from "./views/engines.js";
import { importView } from "./views/import.js";
import { moveView } from "./views/move.js";

const ROUTES = [
  { pattern: /^\/?$/, view: enginesView, menu: "#/" },
  { pattern: /^\/engines\/(\w+)$/, view: engineView, menu: "#/" },
  { pattern: /^\/compare\/(\w+)\/(\w+)$/, view: compareView, menu: "#/" },
  { pattern: /^\/aliases$/, view: aliasesView, menu: "#/aliases" },
  { pattern: /^\/aliases\/([\w.:%-]+)$/, view: aliasView, menu: "#/aliases" },
  { pattern: /^\/move$/, view: moveView, menu: "#/aliases" },
  { pattern: /^\/build$/, view: buildView, menu: "#/build" },
  { pattern: /^\/import$/, view: importView, menu: "#/import" },
];

const main = document.querySelector("main");
let shown = new AbortController();

// Renders the view for the current URL. The view gets `signal`, which aborts its requests and timers when the user
// leaves it, and `reload`, which redraws it in place.
async function show({ isNewPage = false } = {}) {
  shown.abort();
  shown = new AbortController();
  const { signal } = shown;
  const [, path, search] = location.hash.match(/^#?([^?]*)(.*)$/s);
  const route = ROUTES.find(({ pattern }) => pattern.test(path));
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.getAttribute("href") === route?.menu ? "page" : null;
  }
  main.ariaBusy = "true";
  const page = { signal, query: new URLSearchParams(search), reload: () => signal.aborted || show() };
  let content;
  try {
    if (route) await loadRights(signal);
    content = route ? await route.view(page, ...path.match(route.pattern).slice(1)) : unknownPage();
  } catch (error) {
    content = failedPage(error, page);
  }
  if (signal.aborted) return;
  const hadFocus = main.contains(document.activeElement);
  const notice = takeNotice();
  fill(main, notice, content);
  showToken();
  main.ariaBusy = null;
  document.title = `${main.querySelector("h1").textContent} · trtcache`;
  if (isNewPage || notice) scrollTo(0, 0);
  if (isNewPage || hadFocus || notice) (notice ?? main).focus({ preventScroll: true });
}

function showToken() {
  const change = async () => (await askForToken("The present token stays unless the new one works.")) && show();
  const forget = () => {
    forgetToken();
    location.reload(); // Reloading clears any data that was fetched with the token.
  };
  const { name, scope } = rights();
  const place = document.querySelector("#token");
  place.hidden = !token();
  if (!place.firstChild) {
    const button = (label, onclick) => h("button", { type: "button", onclick }, label);
    fill(place, h("span.muted"), button("Change token", change), button("Forget token", forget));
  }
  place.firstChild.textContent = name ? `${name} · ${scope}` : "";
}

function unknownPage() {
  return h("div.page", h("h1", "No such page"), h("p", h("a", { href: "#/" }, "See the engines")));
}

function failedPage(error, page) {
  const again = h("button", { onclick: page.reload }, "Try again");
  return h("div.page", h("h1", "This cannot be shown"), failureBox(error), h("p", again));
}

addEventListener("hashchange", () => show({ isNewPage: true }));
show();
