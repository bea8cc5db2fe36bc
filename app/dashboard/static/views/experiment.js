// The view of one experiment: its progress, comparison, scores, setup and replays.

import { fetchJson } from "../api.js";
import {
  joinParts,
  renderBadge,
  renderCard,
  renderDetails,
  renderHeading,
  renderLink,
  renderNote,
  renderPagination,
  renderProperties,
  renderStatistics,
  renderStatusTabs,
  renderTable,
  renderUserText,
} from "../components.js";
import { h } from "../dom.js";
import {
  formatCount,
  formatDecimal,
  formatDollars,
  formatInteger,
  formatRatio,
  formatReference,
  formatSeconds,
  formatTimestamp,
} from "../format.js";
import { buildHref, buildThreadHref, encodePath } from "../router.js";
import { renderComparison } from "./comparison.js";
import { renderDatasetLink } from "./datasets.js";
import { renderCandidateName } from "./experiments.js";
import { renderJobStatus } from "./job-status.js";
import { renderJudgeLinks } from "./judges.js";
import { renderReplayOutput, renderReplayVerdicts } from "./replay.js";

const REPLAYS_PER_PAGE = 10;

async function renderExperiment({ id, query }) {
  const experimentPath = encodePath`/experiments/${id}`;
  const [experiment, page] = await Promise.all([
    fetchJson(experimentPath),
    fetchJson(`${experimentPath}/items`, {
      status: query.status,
      cursor: query.cursor,
      limit: REPLAYS_PER_PAGE,
    }),
  ]);
  const scoreColumns = {
    Score: (score) => score.name,
    Judge: (score) => score.judge,
    "Mean #": (score) => formatDecimal(score.mean),
    "Verdicts #": (score) => formatInteger(score.n),
  };
  const replayColumns = {
    Request: (item) => [
      renderUserText(item.output?.request ?? item.example_id),
      item.thread_id &&
        renderNote(
          renderLink(
            buildThreadHref(item.workspace_id, item.thread_id),
            "Its thread in production",
          ),
        ),
    ],
    "What the candidate did": renderReplayOutput,
    Verdicts: renderReplayVerdicts,
  };
  return [
    renderHeading(experiment.name, {
      backLink: { text: "Experiments", href: buildHref("/experiments") },
      description: joinParts([
        renderCandidateName(experiment.candidate),
        renderDatasetLink(experiment),
        formatTimestamp(experiment.created_at),
      ]),
      aside: experiment.status !== "succeeded" && renderBadge(experiment.status),
    }),
    // The wrapper is always present, so that later siblings keep their index in `patchChildren`.
    h("div.job-status", await renderJobStatus(experiment)),
    renderSummary(experiment),
    await renderComparison(experiment, query),
    h(
      "div.columns",
      renderCard(
        "Scores",
        {},
        renderTable(experiment.scores, scoreColumns, "There are no verdicts yet."),
        experiment.notes.map((note) => renderNote(note)),
      ),
      renderCard("Setup", {}, renderSetup(experiment)),
    ),
    renderCard(
      "Replays",
      { aside: renderStatusTabs(experiment.counts) },
      renderTable(page.items, replayColumns),
      renderPagination(page),
    ),
  ];
}

function renderSummary({ total, pending, counts, unscored, usage, spending }) {
  return renderStatistics({
    Replayed: [
      formatRatio(total - pending, total),
      `${formatInteger(counts.failed)} failed · ${formatInteger(counts.timed_out)} timed out`,
    ],
    Unscored: [formatInteger(unscored), "lack a judge's verdict"],
    "A replay takes": [
      formatSeconds(usage.latency),
      usage.cost === null ? "on average" : `and ${formatDollars(usage.cost)}, on average`,
    ],
    Spent: [formatDollars(spending.cost), formatCount(spending.evaluations, "evaluation")],
  });
}

function renderSetup({ judges, candidate, repetitions, timeout, labels }) {
  const labelTexts = Object.entries(labels).map(([name, value]) => `${name}: ${value}`);
  return [
    renderProperties({
      Judges: renderJudgeLinks(judges.map(({ name, version }) => formatReference(name, version))),
      Endpoint: candidate.endpoint,
      Model: candidate.provider_model,
      Repetitions: formatInteger(repetitions),
      "Time limit": formatSeconds(timeout),
      Labels: labelTexts.join(", ") || null,
    }),
    candidate.instructions && renderDetails("Instructions", renderUserText(candidate.instructions)),
  ];
}

export default { path: "/experiments/:id", render: renderExperiment, refreshSeconds: 60 };
