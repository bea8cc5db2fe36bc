// The view of a judge's measurement on a dataset: its agreement and its largest disagreements.

import { fetchJson } from "../api.js";
import {
  joinParts,
  PAGE_SIZE,
  renderBadge,
  renderCard,
  renderFields,
  renderHeading,
  renderLink,
  renderPagination,
  renderStatistics,
  renderStatusTabs,
  renderTable,
} from "../components.js";
import {
  formatDollars,
  formatInteger,
  formatInterval,
  formatPercent,
  formatReference,
  formatSeconds,
  formatTimestamp,
} from "../format.js";
import { encodePath } from "../router.js";
import { renderAgreementReport } from "./agreement.js";
import { buildDatasetHref, renderDatasetLink } from "./datasets.js";
import { renderJobStatus } from "./job-status.js";
import { buildJudgeHref } from "./judges.js";

async function renderMeasurement({ name, id, query }) {
  const measurementPath = encodePath`/judges/${name}/measurements/${id}`;
  const [measurement, page] = await Promise.all([
    fetchJson(measurementPath),
    fetchJson(`${measurementPath}/items`, {
      status: query.status,
      cursor: query.cursor,
      limit: PAGE_SIZE,
    }),
  ]);
  const { judge, version, report } = measurement;
  const columns = {
    Example: (item) =>
      renderLink(buildDatasetHref(measurement, { example: item.example_id }), item.example_id),
    People: (item) => renderFields(item.expected),
    Judge: (item) =>
      item.error ? [renderBadge(item.status), " ", item.error.detail] : renderFields(item.value),
    "Agreement #": (item) => formatPercent(item.agreement),
  };
  return [
    renderHeading(`${judge} on ${measurement.dataset}`, {
      backLink: { text: judge, href: buildJudgeHref(formatReference(judge, version)) },
      description: joinParts([
        `Version ${version}`,
        renderDatasetLink(measurement),
        formatTimestamp(measurement.created_at),
      ]),
      aside: renderBadge(measurement.status),
    }),
    await renderJobStatus(measurement),
    report && renderSummary(report),
    report &&
      renderCard(
        "Agreement with people",
        { description: "Ranges are 95% intervals." },
        renderAgreementReport(report),
      ),
    renderCard(
      "Examples",
      {
        description: "The widest disagreements first.",
        aside: report && renderStatusTabs(report.counts),
      },
      renderTable(page.items, columns),
      renderPagination(page),
    ),
  ];
}

function renderSummary({ agreement, intervals, counts, stats, cost }) {
  const unjudgedCount = counts.failed + counts.handed_off + counts.over_budget;
  return renderStatistics({
    Agreement: [formatPercent(agreement.score), intervals.score && formatInterval(intervals.score)],
    Judged: [formatInteger(counts.judged), `${formatInteger(unjudgedCount)} without a verdict`],
    Latency: [formatSeconds(stats[0]?.mean_latency), "on average"],
    Cost: [formatDollars(cost), cost === null ? "not known" : "in all"],
  });
}

export default {
  path: "/judges/:name/measurements/:id",
  render: renderMeasurement,
  refreshSeconds: 60,
};
