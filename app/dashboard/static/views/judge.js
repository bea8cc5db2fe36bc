// The view of one judge version: its definition, its agreement with people and its other versions.

import { fetchJson } from "../api.js";
import {
  PAGE_SIZE,
  renderBadge,
  renderCard,
  renderCode,
  renderCurlCommand,
  renderDetails,
  renderEmptyMessage,
  renderFields,
  renderHeading,
  renderLink,
  renderProperties,
  renderTable,
  renderUserText,
} from "../components.js";
import { formatPercent, formatReference, formatTimestamp } from "../format.js";
import { buildHref, encodePath } from "../router.js";
import { renderAgreementReport, renderOverallAgreement } from "./agreement.js";
import { renderCorrectedScores } from "./corrections.js";
import { renderDatasetLink } from "./datasets.js";
import { buildJudgeHref, buildMeasurementHref, renderJudgeLinks } from "./judges.js";

async function renderJudge({ reference }) {
  const judge = await fetchJson(encodePath`/judges/${reference}`);
  const judgePath = encodePath`/judges/${judge.name}`;
  const [liveReports, versions, measurements, correctedScores] = await Promise.all([
    fetchJson(`${judgePath}/agreement`),
    fetchJson(`${judgePath}/versions`, { limit: PAGE_SIZE }),
    fetchJson(`${judgePath}/measurements`, { limit: PAGE_SIZE }),
    renderCorrectedScores(judge),
  ]);
  const findLiveReport = (version) =>
    liveReports.items.find((report) => report.version === version && report.agreement.n);
  const versionColumns = {
    Version: ({ name, version, selected }) => [
      renderLink(buildJudgeHref(formatReference(name, version)), version),
      " ",
      selected && renderBadge("selected"),
    ],
    Made: ({ created_at: createdAt, pins }) => [
      formatTimestamp(createdAt),
      pins.training && ", by training",
    ],
    "Agreement in production": ({ version }) => {
      const report = findLiveReport(version);
      return report && renderOverallAgreement(report);
    },
  };
  const measurementColumns = {
    Measured: (measurement) =>
      renderLink(buildMeasurementHref(measurement), formatTimestamp(measurement.created_at)),
    Version: (measurement) => measurement.version,
    Dataset: renderDatasetLink,
    Status: (measurement) => renderBadge(measurement.status),
    "Agreement #": (measurement) => formatPercent(measurement.score),
  };
  const liveReport = findLiveReport(judge.version);
  return [
    renderHeading(judge.name, {
      backLink: { text: "Judges", href: buildHref("/judges") },
      description: `Version ${judge.version}`,
    }),
    renderCard("Definition", {}, renderDefinition(judge)),
    correctedScores,
    renderCard(
      "Agreement in production",
      { description: "On what people have rated too. Ranges are 95% intervals." },
      liveReport
        ? renderAgreementReport(liveReport)
        : renderEmptyMessage("People have rated nothing that this version has judged."),
    ),
    renderCard(
      "Agreement on datasets",
      {},
      renderTable(
        measurements.items,
        measurementColumns,
        "It has not been measured. With a dataset named rated:",
      ),
      !measurements.items.length &&
        renderCurlCommand("POST", `${judgePath}/measurements`, { dataset: "rated" }),
    ),
    renderCard("Versions", {}, renderTable(versions.items, versionColumns)),
  ];
}

function renderDefinition(judge) {
  return [
    renderProperties({
      Kind: judge.kind,
      Gives: judge.feedback_type,
      Reads: judge.input ?? "A dataset's inputs, as they are",
      Model: judge.pins.model ?? judge.model,
      Endpoint: judge.endpoint && `${judge.endpoint}, as ${judge.remote_name}`,
      "Asks in turn": judge.judges && renderJudgeLinks(judge.judges),
      "Hands off below": judge.min_confidence && formatPercent(judge.min_confidence),
      "Hands off when": judge.hand_off_when && renderCode(judge.hand_off_when),
      Expressions: judge.fields && renderFields(judge.fields),
    }),
    judge.instructions && renderDetails("Instructions", renderUserText(judge.instructions)),
  ];
}

export default { path: "/judges/:reference", render: renderJudge, refreshSeconds: 60 };
