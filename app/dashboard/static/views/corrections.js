// A judge's rate or mean scores, corrected for its bias with the labels from reviews.

import { fetchJson } from "../api.js";
import {
  joinParts,
  renderBadge,
  renderCard,
  renderDetails,
  renderNote,
  renderTable,
} from "../components.js";
import { h } from "../dom.js";
import {
  formatCount,
  formatDecimal,
  formatInteger,
  formatInterval,
  formatPercent,
  formatRatio,
  formatReference,
} from "../format.js";

const formatLabelsNeeded = (correction) =>
  `Needs ${formatCount(correction.labels_needed, "more label")}`;

const renderSampleSummary = ({ labels, unanswered, labels_to_halve: labelsToHalve }) =>
  joinParts([
    formatCount(labels, "label"),
    unanswered > 0 && `${formatInteger(unanswered)} skipped or open`,
    labelsToHalve && `about ${formatInteger(labelsToHalve)} more would halve the range`,
  ]);

/** Render which threads or turns a correction applies to, or return `null` if there are none. */
function renderPopulation({ on: targetKind, whole, size, selected, description }) {
  if (!size) return null;
  const coverage =
    size === selected ? `all ${formatInteger(size)}` : `only ${formatRatio(size, selected)}`;
  const qualifier = whole || size < selected ? "" : ", as they were at the draw";
  const summary = `For ${coverage} ${targetKind}s${qualifier}`;
  return h("div.note", renderDetails(summary, h("p", description)));
}

/** Render an evaluator's corrected completion rate as a list item, or `null` if it has none. */
export function renderCorrectedRate({ corrected: correction }) {
  if (!correction) return null;
  const {
    rate,
    interval,
    labels_alone: labelRate,
    labels_alone_interval: labelInterval,
  } = correction;
  const details =
    rate === null
      ? renderNote(formatLabelsNeeded(correction))
      : [
          renderNote(formatInterval(interval), " · ", renderSampleSummary(correction)),
          renderNote(
            `The labels alone: ${formatPercent(labelRate)}, ${formatInterval(labelInterval)}`,
          ),
          renderPopulation(correction.population),
        ];
  const label = h(
    "div",
    "Corrected by reviews ",
    correction.simulated && renderBadge("simulated"),
    details,
  );
  return h("li.corrected", h("div", label, h("strong.number", formatPercent(rate))));
}

/** Fetch and render a judge's corrected mean scores, or return `null` if it has had no review. */
export async function renderCorrectedScores({ name, version }) {
  const { items: scores } = await fetchJson("/measures/corrected", {
    judge: formatReference(name, version),
  });
  if (!scores.length) return null;
  const renderMean = (mean, interval) => [
    formatDecimal(mean),
    interval && renderNote(formatInterval(interval, formatDecimal)),
  ];
  const columns = {
    Score: (score) => [
      score.name,
      " ",
      score.simulated && renderBadge("simulated"),
      renderPopulation(score.population),
    ],
    "Corrected #": (score) =>
      score.mean === null ? formatLabelsNeeded(score) : renderMean(score.mean, score.interval),
    "The judge alone #": (score) => renderMean(score.judge_alone),
    "The labels alone #": (score) => renderMean(score.labels_alone, score.labels_alone_interval),
    From: (score) => renderNote(renderSampleSummary(score)),
  };
  const description =
    "The mean that people would give, from a random sample. Ranges are 95% intervals.";
  return renderCard("Corrected by reviews", { description }, renderTable(scores, columns));
}
