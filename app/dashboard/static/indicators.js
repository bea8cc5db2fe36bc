// Numbers with a small graphic beside them. The graphic repeats the text, so it is `aria-hidden`.

import { getStatusVariant, joinParts, renderMutedText, renderNote } from "./components.js";
import { h, setStyles } from "./dom.js";
import {
  formatIdentifier,
  formatInteger,
  formatInterval,
  formatPercent,
  formatSignedDecimal,
  MISSING_VALUE,
} from "./format.js";

const AXIS_PADDING_FACTOR = 1.15;

const formatCssPercent = (fraction) => `${100 * fraction}%`;

/** Render `value` as a point and `interval` as a bar, on an axis from `min` to `max`. */
function renderIntervalBar(value, interval, { min = 0, max = 1, variant = "" } = {}) {
  const getPosition = (number) => (number - min) / (max - min);
  const { low, high } = interval ?? { low: value, high: value };
  return h(
    variant ? `div.interval.${variant}` : "div.interval",
    { "aria-hidden": "true" },
    min < 0 && setStyles(h("span.zero"), { left: formatCssPercent(getPosition(0)) }),
    setStyles(h("span.range"), {
      left: formatCssPercent(getPosition(low)),
      width: formatCssPercent(getPosition(high) - getPosition(low)),
    }),
    setStyles(h("span.point"), { left: formatCssPercent(getPosition(value)) }),
  );
}

/** Render a rate from 0 to 1 with its confidence interval and a caption, such as a sample size. */
export function renderRateEstimate(rate, interval, caption) {
  if (rate === null || rate === undefined) return renderMutedText(MISSING_VALUE);
  return h(
    "div.estimate",
    h("strong", formatPercent(rate)),
    renderIntervalBar(rate, interval),
    renderNote(joinParts([interval && formatInterval(interval), caption])),
  );
}

/** Render a signed difference with its confidence interval, on an axis centred on zero. */
export function renderDifference(difference, interval, variant) {
  if (difference === null) return renderMutedText(MISSING_VALUE);
  const magnitudes = [difference, interval?.low ?? 0, interval?.high ?? 0].map(Math.abs);
  const axisLimit = AXIS_PADDING_FACTOR * Math.max(...magnitudes) || 1;
  return h(
    "div.estimate",
    h("strong", formatSignedDecimal(difference)),
    renderIntervalBar(difference, interval, { min: -axisLimit, max: axisLimit, variant }),
    renderNote(
      interval ? formatInterval(interval, formatSignedDecimal) : "too few pairs for an interval",
    ),
  );
}

/**
 * Render counts by status as a stacked bar with a caption. If `total` exceeds the sum of `counts`,
 * the rest of the bar stays empty.
 */
export function renderStackedBar(
  counts,
  total = Object.values(counts).reduce((sum, count) => sum + count, 0),
) {
  const nonZeroCounts = Object.entries(counts).filter(([, count]) => count);
  const segments = nonZeroCounts.map(([status, count]) =>
    setStyles(h(`span.${getStatusVariant(status)}`), { width: formatCssPercent(count / total) }),
  );
  const captions = nonZeroCounts.map(
    ([status, count]) => `${formatInteger(count)} ${formatIdentifier(status)}`,
  );
  return h(
    "div",
    h("div.stacked-bar", { "aria-hidden": "true" }, segments),
    renderNote(captions.length ? joinParts(captions) : "none yet"),
  );
}
