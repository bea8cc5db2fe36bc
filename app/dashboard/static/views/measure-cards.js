// The overview's card for each measure: its rate, its chart, and counts that link to lists.

import { renderRateChart } from "../chart.js";
import { renderLink, renderNote } from "../components.js";
import { h } from "../dom.js";
import {
  formatInteger,
  formatInterval,
  formatPercent,
  formatRatio,
  formatReference,
} from "../format.js";
import {
  buildRevisionListHref,
  buildThreadListHref,
  createEvaluatorRateGetter,
  getCompletionRate,
  getDropOffRate,
  getRewriteRate,
} from "../rates.js";
import { renderCorrectedRate } from "./corrections.js";

const MAX_EVALUATOR_LINES = 3; // The stylesheet defines this many `--evaluator-N` colours.
const LAST_TURN_LABELS = {
  completed: "after a completed turn",
  paused: "after the agent asked them something",
  failed: "after a failed turn",
  stopped: "after a stopped turn",
  running: "after a turn that never ended",
  none: "without any turn",
};

/**
 * Render the drop-off, rewrites and completion cards. `totals` is the response of GET /measures for
 * `filters`, and `periods` are the series' items, each with its own `name` and `filters`.
 */
export function renderMeasureCards(totals, periods, filters) {
  // `series` has a `{ name, getRate }` for each line of the chart. The first is the headline's.
  const renderMeasureCard = ({ title, description, series, counts }) => {
    const { rate, interval, ratio, href } = series[0].getRate(totals, filters);
    const plot = {
      periods: periods.map(({ name, provisional }) => ({ name, provisional })),
      lines: series.map(({ name, getRate }) => ({
        name,
        points: periods.map((period) => getRate(period, period.filters)),
      })),
    };
    return h(
      "section.card.measure",
      { "aria-label": title },
      h("header", h("h2", title), renderNote(description)),
      h(
        "div.headline",
        h("strong", formatPercent(rate)),
        rate === null
          ? renderNote("Nothing to count yet")
          : renderNote(formatInterval(interval), h("br"), renderLink(href, ratio)),
      ),
      renderRateChart(`${title} over time. The table below has the same numbers.`, plot),
      h("ul.counts", counts),
    );
  };
  const evaluators = totals.completion.evaluators.toSorted((a, b) => b.threads - a.threads);
  const evaluatorSeries = evaluators
    .slice(0, MAX_EVALUATOR_LINES)
    .map((evaluator) => ({ name: evaluator.name, getRate: createEvaluatorRateGetter(evaluator) }));
  return h(
    "div.measures",
    renderMeasureCard({
      title: "Drop-off",
      description: "Threads that people did not come back to",
      series: [{ name: "Drop-off", getRate: getDropOffRate }],
      counts: renderDropOffCounts(totals.drop_off, filters),
    }),
    renderMeasureCard({
      title: "Rewrites",
      description: "The agent's revisions that people rewrote",
      series: [{ name: "Rewritten", getRate: getRewriteRate }],
      counts: renderRewriteCounts(totals.rewrites, filters),
    }),
    renderMeasureCard({
      title: "Completion",
      description: "Threads that achieved what was asked, as people say",
      series: [{ name: "People", getRate: getCompletionRate }, ...evaluatorSeries],
      counts: renderCompletionCounts(totals.completion.people, evaluators, filters),
    }),
  );
}

/** Render a label and a value as a list item: a link if `href` is set, indented if a subcount. */
function renderCountRow(label, value, href, { isSubcount = false } = {}) {
  const content = h(href ? "a" : "div", { href }, h("span", label), h("span.number", value));
  return h(isSubcount ? "li.subcount" : "li", content);
}

function renderDropOffCounts(dropOff, filters) {
  const renderCount = (label, count, listFilters, options) => {
    const href = listFilters && buildThreadListHref(filters, listFilters);
    return renderCountRow(label, formatInteger(count), href, options);
  };
  const renderSubcount = (label, count, listFilters) =>
    renderCount(label, count, listFilters, { isSubcount: true });
  const countsByLastTurn = Object.entries(dropOff.dropped_by_last_turn).filter(
    ([, count]) => count,
  );
  return [
    renderCount("Dropped", dropOff.dropped, { outcome: "dropped" }),
    renderSubcount("yet said it was completed", dropOff.dropped_but_completed, {
      outcome: "dropped",
      completed: true,
    }),
    dropOff.unresolved_proposal > 0 &&
      renderSubcount("with a proposal unanswered", dropOff.unresolved_proposal, {
        outcome: "unresolved_proposal",
      }),
    countsByLastTurn.map(([status, count]) => {
      const listFilters = status === "none" ? null : { outcome: "dropped", last_turn: status };
      return renderSubcount(LAST_TURN_LABELS[status], count, listFilters);
    }),
    renderCount("Continued", dropOff.continued, { outcome: "continued" }),
    renderCount("Too soon to tell", dropOff.pending, { outcome: "pending" }),
  ];
}

function renderRewriteCounts(rewrites, filters) {
  const renderCount = (label, count, outcome) =>
    renderCountRow(label, formatInteger(count), buildRevisionListHref(filters, { outcome }));
  return [
    renderCount("Rewritten", rewrites.rewritten, "rewritten"),
    renderCount("Kept", rewrites.agent_revisions - rewrites.rewritten, "kept"),
    renderCount("Rejected proposals, not in the rate", rewrites.rejected_proposals, "rejected"),
    rewrites.unmeasured > 0 &&
      renderCount("Unmeasured, not in the rate", rewrites.unmeasured, "unmeasured"),
  ];
}

function renderCompletionCounts(people, evaluators, filters) {
  const renderCount = (label, count, completed) =>
    renderCountRow(label, formatInteger(count), buildThreadListHref(filters, { completed }));
  const renderEvaluatorRate = ({ name, version, rate, interval, completed, threads }, index) => {
    const reference = formatReference(name, version);
    const selector =
      index < MAX_EVALUATOR_LINES ? `span.legend-item.evaluator-${index + 1}` : "span";
    const label = [
      h(selector, { title: reference }, `As ${name} judges`),
      renderNote(`version ${version}`),
      renderNote(`${formatInterval(interval)} · ${formatRatio(completed, threads)}`),
    ];
    const href = buildThreadListHref(filters, { evaluator: reference, completed: true });
    return renderCountRow(label, formatPercent(rate), href);
  };
  return [
    renderCount("Completed", people.completed, true),
    renderCount("Not completed", people.threads - people.completed, false),
    evaluators.map((evaluator, index) => [
      renderEvaluatorRate(evaluator, index),
      renderCorrectedRate(evaluator),
    ]),
  ];
}
