// An experiment's comparison with a baseline: the gate's result, score differences and regressions.

import { fetchJson } from "../api.js";
import {
  getStatusVariant,
  renderApiMessage,
  renderBadge,
  renderCard,
  renderClientError,
  renderDetails,
  renderEmptyMessage,
  renderNote,
  renderTable,
  renderUserText,
} from "../components.js";
import { renderInput, renderSelect } from "../controls.js";
import { h } from "../dom.js";
import { pickProperties } from "../filters.js";
import {
  formatCount,
  formatDecimal,
  formatIdentifier,
  formatInteger,
  formatReference,
  formatSignedDecimal,
  formatTimestamp,
} from "../format.js";
import { renderDifference } from "../indicators.js";
import { encodePath } from "../router.js";
import { isInProgress } from "./job-status.js";
import { renderReplayOutput, renderReplayVerdicts } from "./replay.js";

const CRITERIA_PARAMETERS = [
  "margin",
  "lower_is_better",
  "higher_is_better",
  "judges",
  "allow_shared_failures",
];

const REGRESSION_COLUMNS = {
  Request: (regression) => [
    renderUserText(regression.candidate.output?.request ?? regression.example_id),
    renderNote(
      regression.name
        ? `${regression.name} ${formatSignedDecimal(regression.difference)}`
        : "The candidate failed",
    ),
  ],
  Baseline: ({ baseline }) => [renderReplayOutput(baseline), renderReplayVerdicts(baseline)],
  Candidate: ({ candidate }) => [renderReplayOutput(candidate), renderReplayVerdicts(candidate)],
};

/**
 * Fetch and render the comparison of `experiment` with `query.baseline`. The default baseline is
 * the latest earlier experiment that succeeded on the same dataset version and split.
 */
export async function renderComparison(experiment, query) {
  const dataset = formatReference(experiment.dataset, experiment.dataset_version);
  const page = await fetchJson("/experiments", { dataset });
  const otherExperiments = page.items.filter(({ id }) => id !== experiment.id);
  const defaultBaseline = otherExperiments.find(
    (other) =>
      new Date(other.created_at) < new Date(experiment.created_at) &&
      other.status === "succeeded" &&
      other.split === experiment.split,
  );
  const baselineId = query.baseline ?? defaultBaseline?.id;
  const options = otherExperiments.map((other) => [
    other.id,
    `${other.name} · ${formatTimestamp(other.created_at)}`,
  ]);
  const controls = h(
    "div.controls",
    renderSelect(
      "Baseline",
      "baseline",
      baselineId ? options : [["", "Choose…"], ...options],
      baselineId,
    ),
    renderInput("May be worse by", "margin", query.margin, { placeholder: "chance", size: 10 }),
  );
  let content;
  if (!baselineId && !otherExperiments.length) {
    content = renderEmptyMessage(
      "Run another candidate on this version of the dataset to compare the two.",
    );
  } else if (!baselineId) {
    content = renderEmptyMessage("Choose a baseline to compare this experiment with.");
  } else if (isInProgress(experiment)) {
    content = renderEmptyMessage("The comparison appears when the replays have ended.");
  } else {
    content = await fetchJson(encodePath`/experiments/${experiment.id}/comparison`, {
      baseline: baselineId,
      ...pickProperties(query, CRITERIA_PARAMETERS),
    }).then(renderComparisonResult, renderClientError);
  }
  return renderCard("Comparison", { aside: otherExperiments.length > 0 && controls }, content);
}

function renderComparisonResult({ passed, reasons, scores, failures, usage, regressions, notes }) {
  const meanColumns = {
    "Baseline #": (row) => formatDecimal(row.baseline),
    "Candidate #": (row) => formatDecimal(row.candidate),
  };
  const scoreColumns = {
    Score: (score) => [score.name, renderNote(score.judge)],
    ...meanColumns,
    "Difference, with its 95% interval": (score) =>
      renderDifference(score.difference, score.interval, getStatusVariant(score.conclusion)),
    Conclusion: (score) => [
      renderBadge(score.conclusion),
      score.p_value !== null &&
        renderNote(score.p_value < 0.001 ? "p < 0.001" : `p = ${formatDecimal(score.p_value)}`),
    ],
    "Pairs #": (score) => [
      formatInteger(score.pairs),
      score.better !== null &&
        renderNote(`${formatInteger(score.better)} better · ${formatInteger(score.worse)} worse`),
    ],
  };
  const usageColumns = {
    "For one replay": (metric) => formatIdentifier(metric.name),
    ...meanColumns,
    Difference: (metric) => renderDifference(metric.difference, metric.interval, "neutral"),
  };
  const newlyFailing = formatCount(failures.newly_failing, "example");
  const failureSummary = `${newlyFailing} newly failing, ${formatInteger(failures.fixed)} fixed.`;
  const measuredUsage = usage.filter((metric) => metric.pairs);
  return [
    h(
      `div.gate.${passed ? "success" : "danger"}`,
      h("strong", passed ? "The candidate passes" : "The candidate does not pass"),
      reasons.map(({ detail }) => h("p", renderApiMessage(detail))),
    ),
    renderTable(scores, scoreColumns, "The two have no score in common."),
    [failureSummary, ...notes].map((message) => renderNote(renderApiMessage(message))),
    regressions.length > 0 &&
      renderDetails("The worst regressions", renderTable(regressions, REGRESSION_COLUMNS)),
    renderDetails(
      "Latency in seconds, tokens, and cost in USD",
      renderTable(measuredUsage, usageColumns, "They are not known."),
    ),
  ];
}
