// The filters of the measures' views: parsed from the route's query, and edited through controls.

import { renderDetails } from "./components.js";
import { renderInput, renderSelect } from "./controls.js";
import { h } from "./dom.js";
import { capitalizeText, formatIdentifier, formatTimestamp } from "./format.js";
import { buildCurrentHref, buildHref, updateQuery } from "./router.js";

const DAY_MS = 86_400_000;
const DATE_RANGES = {
  "2d": { label: "Today and yesterday", days: 2, interval: "hour" },
  "7d": { label: "Last 7 days", days: 7, interval: "day" },
  "30d": { label: "Last 30 days", days: 30, interval: "day" },
  "90d": { label: "Last 90 days", days: 90, interval: "week" },
  "365d": { label: "Last year", days: 365, interval: "month" },
  all: { label: "All time", interval: "week" },
  custom: { label: "Between dates", interval: "day" },
};
const DIMENSION_PARAMETERS = ["workspace", "agent", "artifact_kind", "label"];
const NON_DATE_PARAMETERS = [...DIMENSION_PARAMETERS, "window", "threshold"];
const FILTER_PARAMETERS = [...DIMENSION_PARAMETERS, "since", "until", "window", "threshold", "tz"];

/** Return an object with only the properties of `object` that are listed in `names`. */
export const pickProperties = (object, names) =>
  Object.fromEntries(names.map((name) => [name, object[name]]));

/**
 * Return the parameters in `query` that every /measures route accepts. A link from a count to its
 * list carries them, so that the list matches the count.
 */
export const getFilters = (query) => pickProperties(query, FILTER_PARAMETERS);

/**
 * Parse the overview's `query` into its date `range`, series `interval` and API `filters`. The
 * default range is the last 30 days, or all time if no workspace has an event in those days.
 */
export function parseOverviewQuery(query, workspaces) {
  const hasRecentEvents = workspaces.some(
    (workspace) => Date.now() - new Date(workspace.newest_at) < 29 * DAY_MS,
  );
  const defaultRange = hasRecentEvents ? "30d" : "all";
  const requestedRange = Object.hasOwn(DATE_RANGES, query.range) ? query.range : defaultRange;
  const range = query.since || query.until ? "custom" : requestedRange;
  const timeZone = query.tz ?? Intl.DateTimeFormat().resolvedOptions().timeZone;
  const { days, interval } = DATE_RANGES[range];
  const since = days ? computeStartDate(days, timeZone) : query.since;
  return {
    range,
    interval: query.interval ?? interval,
    filters: { ...getFilters(query), tz: timeZone, since },
  };
}

/**
 * Return the browser's name for `timeZone`, or `undefined` if it is unknown. An invalid name is
 * left for the API to report.
 */
export function resolveTimeZone(timeZone) {
  try {
    return new Intl.DateTimeFormat("en", { timeZone }).resolvedOptions().timeZone;
  } catch {
    return undefined;
  }
}

/** Return the first date, as YYYY-MM-DD, of the `dayCount` days that end today in `timeZone`. */
function computeStartDate(dayCount, timeZone) {
  // The Swedish locale formats a date as YYYY-MM-DD.
  const today = new Date().toLocaleDateString("sv", { timeZone: resolveTimeZone(timeZone) });
  return new Date(new Date(today) - (dayCount - 1) * DAY_MS).toISOString().slice(0, 10);
}

/** Render the overview's filter controls. The second argument is from `parseOverviewQuery`. */
export function renderFilterControls(query, { range, interval, filters }, workspaces) {
  const rangeOptions = Object.entries(DATE_RANGES).map(([name, { label }]) => [name, label]);
  const setRange = (newRange) =>
    updateQuery({
      range: newRange,
      since: newRange === "custom" ? filters.since : null,
      until: null,
      interval: null,
    });
  const intervalOptions = ["hour", "day", "week", "month"].map((name) => [
    name,
    capitalizeText(name),
  ]);
  const workspaceOptions = [["", "All"], ...workspaces.map(({ id }) => [id, id])];
  const addLabel = (label) => label && updateQuery({ label: [query.label ?? [], label].flat() });
  const timeZoneOptions = Intl.supportedValuesOf("timeZone").map((value) => h("option", { value }));
  const advancedControls = h(
    "div.controls",
    renderInput("Time to come back", "window", query.window, { placeholder: "1h", size: 10 }),
    renderInput("Share that is a rewrite", "threshold", query.threshold, {
      placeholder: "0.2",
      size: 10,
    }),
    renderInput("Time zone", "tz", filters.tz, { list: "zones" }),
    renderInput("Agent", "agent", query.agent, { placeholder: "All", size: 12 }),
    renderInput("Artifact kind", "artifact_kind", query.artifact_kind, {
      placeholder: "All",
      size: 12,
    }),
    renderInput("Label", "label", "", { placeholder: "name:value", size: 14 }, addLabel),
    h("datalist", { id: "zones" }, timeZoneOptions),
  );
  const dateInputs = [
    renderInput("From", "since", query.since, { type: "date" }),
    renderInput("Before", "until", query.until, { type: "date" }),
  ];
  return h(
    "div.controls",
    { role: "group", "aria-label": "What is measured" },
    renderSelect("Period", "range", rangeOptions, range, setRange),
    h("div.controls", { hidden: range !== "custom" }, dateInputs),
    renderSelect("By", "interval", intervalOptions, interval),
    renderSelect("Workspace", "workspace", workspaceOptions, query.workspace),
    renderDetails("More", advancedControls),
  );
}

/**
 * Render a chip for each active filter in `query`, which removes that filter when clicked. Dates
 * and a view's own parameters get a chip only if they are in `extraParameters`.
 */
export function renderFilterChips(query, extraParameters = []) {
  const getValues = (name) => [query[name] ?? []].flat();
  const renderChip = (name, value) => {
    const remainingValues = getValues(name).filter((otherValue) => otherValue !== value);
    const href = buildCurrentHref({ [name]: remainingValues });
    const isTimestamp = ["since", "until"].includes(name) && value.includes("T");
    const valueText = isTimestamp
      ? formatTimestamp(value, resolveTimeZone(query.tz))
      : value || "none";
    const text = `${formatIdentifier(name)}: ${valueText}`;
    return h("a.chip", { href, "aria-label": `Remove ${text}` }, text);
  };
  const names = [...extraParameters, ...NON_DATE_PARAMETERS];
  return h(
    "div.row.chips",
    names.map((name) => getValues(name).map((value) => renderChip(name, value))),
  );
}

/** Build the `backLink` from a list to the overview, with all filters but dates and time zone. */
export const buildOverviewBackLink = (query) => ({
  text: "Measures",
  href: buildHref("/measures", pickProperties(query, NON_DATE_PARAMETERS)),
});
