// The list of judges, and links to a judge from other views.

import { fetchJson } from "../api.js";
import {
  joinParts,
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
import { formatReference } from "../format.js";
import { renderRateEstimate } from "../indicators.js";
import { buildHref, encodePath } from "../router.js";
import { renderOverallAgreement } from "./agreement.js";

const JUDGES_PER_PAGE = 20; // Each row needs up to three additional requests.

/** Build the `href` of a judge. `reference` is `name` or `name@version`. */
export const buildJudgeHref = (reference) => buildHref(encodePath`/judges/${reference}`);

/** Build the `href` of a judge's measurement on a dataset. */
export const buildMeasurementHref = ({ judge, id }) =>
  buildHref(encodePath`/judges/${judge}/measurements/${id}`);

/** Render comma-separated links to the judges in `references`. */
export const renderJudgeLinks = (references) =>
  joinParts(
    references.map((reference) => renderLink(buildJudgeHref(reference), reference)),
    ", ",
  );

async function renderJudgeList({ query }) {
  const page = await fetchJson("/judges", { cursor: query.cursor, limit: JUDGES_PER_PAGE });
  const heading = renderHeading("Judges", {
    description: "A judge is worth as much as its agreement with people.",
  });
  if (!page.items.length) {
    const hint =
      "A judge gives the same feedback as people do. With a model named small in EVALR_CONFIG:";
    const command = renderCurlCommand("PUT", "/judges/completion", {
      kind: "llm",
      feedback_type: "task_completion",
      input: "transcript",
      model: "small",
    });
    return [heading, renderEmptyState("No judges yet", hint, command)];
  }
  const columns = {
    Judge: ({ judge }) => [
      renderLink(buildJudgeHref(judge.name), judge.name),
      renderNote(joinParts([judge.kind, judge.model, judge.version])),
    ],
    Gives: ({ judge }) => [judge.feedback_type, judge.input && renderNote(`from ${judge.input}`)],
    "Agreement in production": ({ liveReport }) =>
      liveReport?.agreement.n
        ? renderOverallAgreement(liveReport)
        : renderMutedText("Nothing that both have rated"),
    "Agreement on a dataset": ({ measurement }) => {
      if (!measurement) return renderMutedText("Not measured");
      const { agreement, intervals } = measurement.report;
      const link = renderLink(buildMeasurementHref(measurement), measurement.dataset);
      return renderRateEstimate(agreement.score, intervals.score, link);
    },
  };
  const rows = await Promise.all(page.items.map(fetchJudgeRow));
  return [heading, renderCard(null, {}, renderTable(rows, columns), renderPagination(page))];
}

/** Fetch a judge version's agreement in production and its latest successful measurement. */
async function fetchJudgeRow(judge) {
  const versionPath = encodePath`/judges/${formatReference(judge.name, judge.version)}`;
  const [liveReports, measurements] = await Promise.all([
    fetchJson(`${versionPath}/agreement`),
    fetchJson(`${versionPath}/measurements`, { limit: 10 }),
  ]);
  const latest = measurements.items.find(({ status }) => status === "succeeded");
  const measurement =
    latest && (await fetchJson(encodePath`/judges/${judge.name}/measurements/${latest.id}`));
  return { judge, liveReport: liveReports.items[0], measurement };
}

export default { path: "/judges", render: renderJudgeList, refreshSeconds: 60 };
