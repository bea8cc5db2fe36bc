// The entry point: handles sign-in, renders the view of the current route and refreshes it.

import { fetchJson, getApiKey, removeApiKey, storeApiKey } from "./api.js";
import { renderEmptyState, renderError } from "./components.js";
import { h, patchChildren } from "./dom.js";
import { buildHref, getCurrentRoute, matchPath } from "./router.js";
import { SECTIONS } from "./sections.js";
import { renderSignInForm } from "./views/sign-in.js";

const DEFAULT_REFRESH_SECONDS = 15;
const LIVE_REFRESH_SECONDS = 2;
// To spare a slow service, a refresh is delayed by at least this multiple of the last load time.
const BACKOFF_FACTOR = 10;
const MAX_BACKOFF_MS = 120_000;

const viewElement = document.getElementById("view");
const sectionsElement = document.getElementById("sections");
const accountElement = document.getElementById("account");
const statusBanner = document.getElementById("status-banner");

let caller = null; // The response of GET /keys/current: the API key's tenant and scopes.
let renderedPath = null;
let latestUpdateId = 0;
let refreshTimer = null;
let isRefreshDue = false;

/** Store the API key of a sign-in link (`#key=KEY`), and remove it from the URL. */
function consumeSignInLink() {
  const apiKey = new URLSearchParams(location.hash.slice(1)).get("key");
  if (location.hash.startsWith("#/") || !apiKey) return;
  history.replaceState(null, "", buildHref("/"));
  resetSession(apiKey);
}

/** Store `apiKey`, or sign out if it is `null`, and discard the state of the previous key. */
function resetSession(apiKey) {
  if (apiKey) storeApiKey(apiKey);
  else removeApiKey();
  caller = renderedPath = null;
}

function switchApiKey(apiKey) {
  resetSession(apiKey);
  updatePage();
}

const getAllowedSections = () =>
  SECTIONS.filter((section) =>
    caller?.scopes.some((scope) => scope === section.scope || scope === "admin"),
  );

/** Fetch and render the current route's view, as `{ content, section?, refreshSeconds? }`. */
async function loadPage() {
  if (!getApiKey()) return { content: renderSignInForm(switchApiKey) };
  caller ??= await fetchJson("/keys/current");
  const sections = getAllowedSections();
  if (!sections.length) {
    const message = `That key may only ${caller.scopes.join(" and ")}. Use one that may read.`;
    return { content: renderSignInForm(switchApiKey, message) };
  }
  if (getCurrentRoute().path === "/") {
    history.replaceState(null, "", buildHref(sections[0].views[0].path, getCurrentRoute().query));
  }
  const { path, query } = getCurrentRoute();
  for (const section of sections) {
    for (const view of section.views) {
      const pathParameters = matchPath(view.path, path);
      if (!pathParameters) continue;
      const content = await view.render({ ...pathParameters, query });
      return { content, section, refreshSeconds: view.refreshSeconds ?? DEFAULT_REFRESH_SECONDS };
    }
  }
  return { content: renderEmptyState("There is no such page", "Choose a section above.") };
}

/**
 * Load and display the current route's view, then schedule its refresh. The result is discarded if
 * a later update has started. A failed refresh leaves the view on screen, under a warning.
 */
async function updatePage({ isRefresh = false } = {}) {
  const updateId = ++latestUpdateId;
  const startedAt = performance.now();
  clearTimeout(refreshTimer);
  isRefreshDue = false;
  viewElement.ariaBusy = String(!isRefresh);
  const page = await loadPage().catch((error) => ({
    error,
    refreshSeconds: DEFAULT_REFRESH_SECONDS,
  }));
  if (updateId !== latestUpdateId) return;
  viewElement.ariaBusy = "false";
  if (page.error?.status === 401) {
    resetSession(null);
    displayPage({ content: renderSignInForm(switchApiKey, page.error.message) });
  } else if (page.error && isRefresh) {
    statusBanner.textContent = `${page.error.message} What you see may be out of date. Trying again.`;
  } else {
    displayPage(page.error ? { content: renderError(page.error) } : page, isRefresh);
  }
  if (page.refreshSeconds && getApiKey()) {
    const isLive = viewElement.querySelector("[data-live]");
    const intervalMs = 1000 * (isLive ? LIVE_REFRESH_SECONDS : page.refreshSeconds);
    const backoffMs = Math.min((performance.now() - startedAt) * BACKOFF_FACTOR, MAX_BACKOFF_MS);
    refreshTimer = setTimeout(refreshPage, Math.max(intervalMs, backoffMs));
  }
}

/** Refresh the view now or, if the tab is hidden, when it becomes visible. */
function refreshPage() {
  isRefreshDue = true;
  if (!document.hidden) updatePage({ isRefresh: true });
}

/** Put `content` into the document: patched in place on the same path, and otherwise replaced. */
function displayPage({ content, section }, isRefresh) {
  const { path } = getCurrentRoute();
  const isFirstPage = !viewElement.querySelector("h1, h2");
  if (path === renderedPath) {
    patchChildren(viewElement, h("div", content), { skipFocusedControl: isRefresh });
  } else {
    viewElement.replaceChildren(...h("div", content).childNodes);
    scrollTo(0, 0);
    const focusTarget =
      viewElement.querySelector("[autofocus]") ?? (isFirstPage ? null : viewElement);
    focusTarget?.focus({ preventScroll: true });
  }
  renderedPath = path;
  statusBanner.textContent = "";
  const title = viewElement.querySelector("h1")?.textContent;
  document.title = title ? `${title} · evalr` : "evalr";
  updateHeader(section);
}

/** Update the header's section links, tenant name and sign-out button. */
function updateHeader(currentSection) {
  const links = getAllowedSections().map((section) => {
    const href = buildHref(section.views[0].path);
    return h("a", { href, "aria-current": section === currentSection && "page" }, section.name);
  });
  patchChildren(sectionsElement, h("div", links));
  const signOutButton = h("button.link-button", { onclick: () => switchApiKey(null) }, "Sign out");
  const account = caller && [h("span", { title: "Tenant" }, caller.tenant), signOutButton];
  patchChildren(accountElement, h("div", account));
}

function handleNavigation() {
  consumeSignInLink();
  updatePage();
}

addEventListener("hashchange", handleNavigation);
addEventListener("storage", () => switchApiKey(getApiKey())); // Another tab signed in or out.
addEventListener("unhandledrejection", ({ reason }) => (statusBanner.textContent = reason.message));
document.addEventListener("visibilitychange", () => isRefreshDue && refreshPage());
handleNavigation();
