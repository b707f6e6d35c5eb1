// Routes by the URL's fragment, so that every view has a link while the server serves a single page.

import { forgetToken } from "./service/token.js";
import { h } from "./ui/dom.js";
import { failureBox } from "./ui/problem.js";
import { aliasesView } from "./views/aliases.js";
import { buildView } from "./views/build.js";
import { compareView } from "./views/compare.js";
import { engineView } from "./views/engine.js";
import { enginesView } from "./views/engines.js";

const ROUTES = [
  { pattern: /^\/?$/, view: enginesView, menu: "#/" },
  { pattern: /^\/engines\/(\w+)$/, view: engineView, menu: "#/" },
  { pattern: /^\/compare\/(\w+)\/(\w+)$/, view: compareView, menu: "#/" },
  { pattern: /^\/aliases$/, view: aliasesView, menu: "#/aliases" },
  { pattern: /^\/build$/, view: buildView, menu: "#/build" },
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
    content = route ? await route.view(page, ...path.match(route.pattern).slice(1)) : unknownPage();
  } catch (error) {
    content = failedPage(error, page);
  }
  if (signal.aborted) return;
  const hadFocus = main.contains(document.activeElement);
  main.replaceChildren(content);
  main.ariaBusy = null;
  document.title = `${main.querySelector("h1").textContent} · trtcache`;
  if (isNewPage) scrollTo(0, 0);
  if (isNewPage || hadFocus) main.focus({ preventScroll: true });
}

function unknownPage() {
  return h("div.page", h("h1", "No such page"), h("p", h("a", { href: "#/" }, "See the engines")));
}

function failedPage(error, page) {
  const again = h("button", { onclick: page.reload }, "Try again");
  return h("div.page", h("h1", "This cannot be shown"), failureBox(error), h("p", again));
}

addEventListener("hashchange", () => show({ isNewPage: true }));
document.querySelector("#forget-token").addEventListener("click", () => {
  forgetToken();
  location.reload(); // Reloading clears any data that was fetched with the token.
});
show();
