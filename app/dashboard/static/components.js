// UI components that the views share.

import { ApiError, downloadFile } from "./api.js";
import { h } from "./dom.js";
import {
  capitalizeText,
  formatIdentifier,
  formatInteger,
  formatJson,
  MISSING_VALUE,
} from "./format.js";
import { buildCurrentHref, getCurrentRoute } from "./router.js";

export const PAGE_SIZE = 50;

// A variant is the CSS class that sets a status's colour.
const STATUSES_BY_VARIANT = {
  success: "labelled continued completed succeeded judged kept better accepted selected active",
  danger: "failed timed_out worse rejected",
  warning:
    "skipped no_reply unresolved_proposal rewritten over_budget paused handed_off stopped different",
  info: "running queued pending",
};

/** Render a link to `href`. */
export const renderLink = (href, ...content) => h("a", { href }, content);

/** Render inline text in the muted colour. */
export const renderMutedText = (...content) => h("span.muted", content);

/** Render a paragraph of small, muted text. */
export const renderNote = (...content) => h("p.note", content);

/** Render a paragraph that explains why a card or a table has no content. */
export const renderEmptyMessage = (text) => h("p.empty-message", text);

/** Render `text` as inline code. */
export const renderCode = (text) => h("code", text);

/** Render a message from the API, showing text between backticks as inline code. */
export const renderApiMessage = (message) =>
  message.split("`").map((part, index) => (index % 2 ? renderCode(part) : part));

/** Render user-supplied text, preserving its line breaks. */
export const renderUserText = (text) => h("div.user-text", text);

/** Return the truthy `parts`, strings or nodes, as an array with `separator` between them. */
export const joinParts = (parts, separator = " · ") =>
  parts.filter(Boolean).flatMap((part, index) => (index ? [separator, part] : [part]));

/** Return the CSS class that sets the colour of `status`, or "neutral" for an unknown status. */
export const getStatusVariant = (status) =>
  Object.keys(STATUSES_BY_VARIANT).find((variant) =>
    STATUSES_BY_VARIANT[variant].split(" ").includes(status),
  ) ?? "neutral";

/** Render `status` as a coloured badge, or a dash if it is missing. */
export const renderBadge = (status) =>
  status ? h(`span.badge.${getStatusVariant(status)}`, formatIdentifier(status)) : MISSING_VALUE;

/** Render a view's title. `backLink` is `{ text, href }`, and `aside` appears beside the title. */
export function renderHeading(title, { backLink, description, aside } = {}) {
  return h(
    "header.heading",
    backLink && h("a.back-link", { href: backLink.href }, backLink.text),
    h("div.space-between", h("h1", title), aside && h("div.row", aside)),
    description && h("p.muted", description),
  );
}

/** Render a card. It has a header only if `title` is set, and `aside` appears beside the title. */
export function renderCard(title, { aside, description } = {}, ...content) {
  const titleBlock = h("div", h("h2", title), description && renderNote(description));
  return h("section.card", title && h("header.space-between", titleBlock, aside), content);
}

/** Render the card of a view that has no data. Each string in `content` becomes a paragraph. */
export const renderEmptyState = (title, ...content) =>
  h(
    "section.card.empty-state",
    h("h2", title),
    content.map((child) => (child.nodeType ? child : h("p", child))),
  );

/** Render a curl command that sends `body` as JSON to `path` on this service. */
export function renderCurlCommand(method, path, body) {
  const lines = [
    `curl -X ${method} ${new URL(`.${path}`, location.href)}`,
    '-H "Authorization: Bearer $EVALR_API_KEY"',
    `-d '${JSON.stringify(body)}'`,
  ];
  return renderCodeBlock(lines.join(" \\\n  "));
}

/** Render a block of code. It is focusable, so that the keyboard can scroll it. */
export const renderCodeBlock = (text) => h("pre.code-block", { tabindex: 0 }, text);

/** Render `error` as an alert. Any error other than an `ApiError` is also logged to the console. */
export function renderError(error) {
  if (!(error instanceof ApiError)) console.error(error);
  return h(
    "section.card.error-card",
    { role: "alert" },
    h("h2", "This cannot be shown"),
    h("p", renderApiMessage(error.message)),
  );
}

/**
 * Render a 404, 409 or 422 error as an alert, and rethrow any other. Pass it to `.catch` for one
 * part of a view, so that the controls around that part stay usable.
 */
export function renderClientError(error) {
  if (![404, 409, 422].includes(error.status)) throw error;
  return renderError(error);
}

/**
 * Render a table, or `emptyMessage` if there are no rows. `cellRenderers` maps each column's
 * heading to a function of a row. The suffix " #" on a heading marks a numeric column.
 */
export function renderTable(rows, cellRenderers, emptyMessage = "There are none.") {
  if (!rows.length) return renderEmptyMessage(emptyMessage);
  const columns = Object.entries(cellRenderers).map(([heading, renderCell]) => ({
    name: heading.replace(/ #$/, ""),
    classSelector: heading.endsWith(" #") ? ".number" : "",
    renderCell,
  }));
  const renderCells = (row) =>
    columns.map(({ name, classSelector, renderCell }) =>
      h(`td${classSelector}`, { "data-name": name }, h("div", renderCell(row) ?? MISSING_VALUE)),
    );
  const headerCells = columns.map(({ name, classSelector }) =>
    h(`th${classSelector}`, { scope: "col" }, name),
  );
  const bodyRows = rows.map((row) => h("tr", renderCells(row)));
  return h("div.table", h("table", h("thead", h("tr", headerCells)), h("tbody", bodyRows)));
}

/** Render links to a list's first and next page, or return `null` if `page` is the only one. */
export function renderPagination(page) {
  const firstLink =
    getCurrentRoute().query.cursor && renderLink(buildCurrentHref({}), "First page");
  const scrollToTop = () => scrollTo(0, 0);
  const nextLink =
    page.next_cursor &&
    h(
      "a",
      { href: buildCurrentHref({ cursor: page.next_cursor }), onclick: scrollToTop },
      "Next page",
    );
  if (!firstLink && !nextLink) return null;
  return h("nav.pagination", { "aria-label": "Pages" }, firstLink, nextLink);
}

/** Render labelled values as a description list, omitting `null`, `undefined` and `false`. */
export function renderProperties(valuesByLabel) {
  const entries = Object.entries(valuesByLabel).filter(
    ([, value]) => ![null, undefined, false].includes(value),
  );
  return h(
    "dl.properties",
    entries.map(([label, value]) => h("div", h("dt", label), h("dd", value))),
  );
}

/** Render the non-null fields of a JSON object, such as a verdict, feedback or a judge's input. */
export function renderFields(object) {
  const entries = Object.entries(object ?? {}).filter(([, value]) => value !== null);
  if (!entries.length) return MISSING_VALUE;
  return h(
    "dl.fields",
    entries.map(([name, value]) =>
      h("div", h("dt", name), h("dd", renderUserText(formatJson(value)))),
    ),
  );
}

/** Render a row of large numbers. `statistics` maps each label to `[value, caption]`. */
export function renderStatistics(statistics) {
  const renderStatistic = ([label, [value, caption]]) =>
    h("div", h("dt", label), h("dd", h("strong", value), caption && renderNote(caption)));
  return h("dl.statistics", Object.entries(statistics).map(renderStatistic));
}

/** Render tabs that set the query's `parameter`. The tab whose value is "" clears it. */
export function renderTabs(
  parameter,
  labelsByValue,
  selected = getCurrentRoute().query[parameter] ?? "",
) {
  const renderTab = ([value, label]) => {
    const href = buildCurrentHref({ [parameter]: value || null });
    return h("a", { href, "aria-current": value === selected && "true" }, label);
  };
  return h(
    "nav.tabs",
    { "aria-label": capitalizeText(formatIdentifier(parameter)) },
    Object.entries(labelsByValue).map(renderTab),
  );
}

/** Render tabs that filter a list by `status`: "All", and one for each non-zero count. */
export function renderStatusTabs(counts) {
  const labels = Object.entries(counts)
    .filter(([, count]) => count)
    .map(([status, count]) => [
      status,
      `${capitalizeText(formatIdentifier(status))} ${formatInteger(count)}`,
    ]);
  return renderTabs("status", { "": "All", ...Object.fromEntries(labels) });
}

/** Render `content` in a collapsed `<details>` element. */
export const renderDetails = (summary, ...content) => h("details", h("summary", summary), content);

/** Render a button that downloads the response of GET `path` as `filename`. */
export const renderDownloadButton = (label, filename, path, query) =>
  h("button", { type: "button", onclick: () => downloadFile(filename, path, query) }, label);
