// The list of experiments.

import { fetchJson } from "../api.js";
import {
  joinParts,
  renderBadge,
  renderCard,
  renderCurlCommand,
  renderEmptyState,
  renderHeading,
  renderLink,
  renderMutedText,
  renderNote,
  renderPagination,
  renderTable,
} from "../components.js";
import { h } from "../dom.js";
import { formatDecimal, formatTimestamp } from "../format.js";
import { renderStackedBar } from "../indicators.js";
import { buildHref, encodePath } from "../router.js";
import { renderDatasetLink } from "./datasets.js";
import { isInProgress, renderProgressBar } from "./job-status.js";

const EXPERIMENTS_PER_PAGE = 15; // Each row needs an additional request.
const MAX_SCORES_PER_ROW = 3;

/** Render a candidate's name or model with its version, or a fixed text for recorded turns. */
export function renderCandidateName({ kind, name, version, model }) {
  return kind === "recorded" ? "What production did" : joinParts([name ?? model, version], " ");
}

async function renderExperimentList({ query }) {
  const page = await fetchJson("/experiments", {
    cursor: query.cursor,
    limit: EXPERIMENTS_PER_PAGE,
  });
  const heading = renderHeading("Experiments", {
    description: "Real turns, replayed against a candidate before it ships.",
  });
  if (!page.items.length) {
    const hint =
      "Start with a baseline of what production did. With a dataset named turns and a judge named completion:";
    const command = renderCurlCommand("POST", "/experiments", {
      name: "production",
      dataset: "turns",
      candidate: { kind: "recorded" },
      judges: ["completion"],
    });
    return [heading, renderEmptyState("No experiments yet", hint, command)];
  }
  const renderScore = ({ name, mean }) =>
    h("div", h("strong", formatDecimal(mean)), " ", renderMutedText(name));
  const columns = {
    Experiment: (experiment) => [
      renderLink(buildHref(encodePath`/experiments/${experiment.id}`), experiment.name),
      renderNote(formatTimestamp(experiment.created_at)),
    ],
    Candidate: ({ candidate }) => renderCandidateName(candidate),
    Dataset: renderDatasetLink,
    Status: ({ status }) => renderBadge(status === "succeeded" ? "finished" : status),
    Replays: (experiment) =>
      isInProgress(experiment)
        ? renderProgressBar(experiment.total - experiment.pending, experiment.total)
        : renderStackedBar(experiment.counts, experiment.total),
    "Mean scores": ({ scores }) =>
      scores.length ? scores.slice(0, MAX_SCORES_PER_ROW).map(renderScore) : null,
  };
  const experiments = await Promise.all(
    page.items.map(({ id }) => fetchJson(encodePath`/experiments/${id}`)),
  );
  return [heading, renderCard(null, {}, renderTable(experiments, columns), renderPagination(page))];
}

export default { path: "/experiments", render: renderExperimentList };
