// Extracts the three measures (drop-off, rewrites, completion) from the API's responses.
//
// A rate getter takes `measures`, a response of GET /measures or an item of a series or breakdown,
// and `filters`, the parameters that selected it. It returns `{ rate, interval, ratio, href }`,
// where `ratio` is text such as "3 of 40" and `href` opens the list of what the numerator counts.

import { renderLink } from "./components.js";
import { formatRatio, formatReference } from "./format.js";
import { renderRateEstimate } from "./indicators.js";
import { buildHref } from "./router.js";

/** Build the `href` of the list of threads that match both `filters` and `listFilters`. */
export const buildThreadListHref = (filters, listFilters) =>
  buildHref("/threads", { ...filters, ...listFilters });

/** Build the `href` of the list of revisions that match both `filters` and `listFilters`. */
export const buildRevisionListHref = (filters, listFilters) =>
  buildHref("/revisions", { ...filters, ...listFilters });

const buildRate = ({ rate, interval }, count, total, href) => ({
  rate,
  interval,
  ratio: formatRatio(count, total),
  href,
});

/** Return the drop-off rate in `measures`, with a link to the dropped threads. */
export function getDropOffRate({ drop_off: dropOff }, filters) {
  const href = buildThreadListHref(filters, { outcome: "dropped" });
  return buildRate(dropOff, dropOff.dropped, dropOff.dropped + dropOff.continued, href);
}

/** Return the rewrite rate in `measures`, with a link to the rewritten revisions. */
export function getRewriteRate({ rewrites }, filters) {
  const href = buildRevisionListHref(filters, { outcome: "rewritten" });
  return buildRate(rewrites, rewrites.rewritten, rewrites.agent_revisions, href);
}

/** Return the completion rate by people's feedback, with a link to the completed threads. */
export function getCompletionRate({ completion: { people } }, filters) {
  const href = buildThreadListHref(filters, { completed: true });
  return buildRate(people, people.completed, people.threads, href);
}

/** Create a rate getter for completion according to one version of an evaluator. */
export function createEvaluatorRateGetter({ name, version }) {
  return ({ completion: { evaluators } }, filters) => {
    const completion = evaluators.find(
      (evaluator) => evaluator.name === name && evaluator.version === version,
    );
    if (!completion) return { rate: null };
    const evaluator = formatReference(name, version);
    const href = buildThreadListHref(filters, { completed: true, evaluator });
    return buildRate(completion, completion.completed, completion.threads, href);
  };
}

/** Build a table column for each measure. `getFilters(row)` returns the filters of a row. */
export function buildRateColumns(getFilters) {
  const createCellRenderer = (getRate) => (row) => {
    const { rate, interval, ratio, href } = getRate(row, getFilters(row));
    return renderRateEstimate(rate, interval, renderLink(href, ratio));
  };
  return {
    "Drop-off": createCellRenderer(getDropOffRate),
    Rewrites: createCellRenderer(getRewriteRate),
    Completion: createCellRenderer(getCompletionRate),
  };
}
