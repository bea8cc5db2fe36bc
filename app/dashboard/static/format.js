// Formats numbers, times and names for display. A missing value is a dash, never a zero.

export const MISSING_VALUE = "–";

const DECIMAL_OPTIONS = {
  maximumFractionDigits: 2,
  maximumSignificantDigits: 2,
  roundingPriority: "morePrecision",
};
const DATE_OPTIONS = { month: "short", day: "numeric" };
const TIME_OPTIONS = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };

function createNumberFormatter(options) {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) =>
    value === null || value === undefined ? MISSING_VALUE : format(value).replace("-", "−");
}

/** Format a number as an integer with thousands separators: "1,234". */
export const formatInteger = createNumberFormatter({ maximumFractionDigits: 0 });

/** Format a number with two decimals or two significant digits, whichever is more precise. */
export const formatDecimal = createNumberFormatter(DECIMAL_OPTIONS);

/** Format a number like `formatDecimal`, with a sign unless it is zero: "+0.25". */
export const formatSignedDecimal = createNumberFormatter({
  ...DECIMAL_OPTIONS,
  signDisplay: "exceptZero",
});

/** Format an amount of US dollars: "$0.0081". */
export const formatDollars = createNumberFormatter({
  ...DECIMAL_OPTIONS,
  style: "currency",
  currency: "USD",
});

/** Format a fraction as a percentage with one decimal: "12.5%". */
export const formatPercent = createNumberFormatter({
  style: "percent",
  minimumFractionDigits: 1,
  maximumFractionDigits: 1,
});

/** Format a confidence interval `{ low, high }`: "10.0% to 15.0%". */
export const formatInterval = (interval, formatBound = formatPercent) =>
  interval ? `${formatBound(interval.low)} to ${formatBound(interval.high)}` : MISSING_VALUE;

/** Format a count and its noun, pluralized: "1 pair", "2 pairs". */
export const formatCount = (count, noun) =>
  `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Format a count and its total: "3 of 1,200". */
export const formatRatio = (count, total) => `${formatInteger(count)} of ${formatInteger(total)}`;

/** Format a snake_case identifier as words: `timed_out` becomes "timed out". */
export const formatIdentifier = (identifier) => String(identifier).replaceAll("_", " ");

/** Convert the first character of `text` to upper case. */
export const capitalizeText = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Format the reference to one version of a judge or a dataset: "name@version". */
export const formatReference = (name, version) => `${name}@${version}`;

/** Format a JSON value: a string unchanged, and anything else as indented JSON. */
export const formatJson = (value) =>
  typeof value === "string" ? value : JSON.stringify(value, null, 2);

/** Format a number of seconds in ms, s, min or h, depending on its magnitude. */
export function formatSeconds(seconds) {
  if (seconds === null || seconds === undefined) return MISSING_VALUE;
  if (seconds < 1) return `${formatInteger(seconds * 1000)} ms`;
  if (seconds < 120) return `${formatDecimal(seconds)} s`;
  if (seconds < 7200) return `${formatInteger(seconds / 60)} min`;
  return `${formatInteger(seconds / 3600)} h`;
}

/** Format an ISO 8601 duration: `P1DT30M` becomes "1 day 30 minutes". */
export function formatDuration(isoDuration) {
  const unitNames = { Y: "year", D: "day", H: "hour", M: "minute", S: "second" };
  return [...isoDuration.matchAll(/([\d.]+)([YDHMS])/g)]
    .map(([, amount, unit]) => `${amount} ${unitNames[unit]}${amount === "1" ? "" : "s"}`)
    .join(" ");
}

/**
 * Format a timestamp as a date and time in `timeZone`, by default the browser's. The year is
 * omitted if it is the current one.
 */
export function formatTimestamp(timestamp, timeZone) {
  if (!timestamp) return MISSING_VALUE;
  const date = new Date(timestamp);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return date.toLocaleString("en", { ...DATE_OPTIONS, ...TIME_OPTIONS, year, timeZone });
}

/** Format a timestamp as hours and minutes in the browser's time zone: "14:05". */
export const formatTimeOfDay = (timestamp) =>
  new Date(timestamp).toLocaleTimeString("en", TIME_OPTIONS);

/** Create a function that formats a period's start, at the precision of a series' `interval`. */
export function createPeriodFormatter(interval, timeZone) {
  const optionsByInterval = {
    hour: { ...DATE_OPTIONS, ...TIME_OPTIONS },
    month: { month: "short", year: "numeric" },
  };
  const options = optionsByInterval[interval] ?? DATE_OPTIONS;
  const { format } = new Intl.DateTimeFormat("en", { ...options, timeZone });
  return (start) => format(new Date(start));
}

/** Format an artifactr actor as its name, or else its id, client id or kind. */
export const formatActor = (actor) =>
  String(actor.name ?? actor.id ?? actor.client_id ?? formatIdentifier(actor.kind));
