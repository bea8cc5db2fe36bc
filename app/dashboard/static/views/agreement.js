// A judge's agreement with people's feedback, in production or on a dataset.

import { renderNote, renderTable } from "../components.js";
import { h, setStyles } from "../dom.js";
import {
  formatCount,
  formatDecimal,
  formatInteger,
  formatInterval,
  formatPercent,
  MISSING_VALUE,
} from "../format.js";
import { renderRateEstimate } from "../indicators.js";

/** Render an agreement report's overall score, with its interval and number of pairs. */
export const renderOverallAgreement = ({ agreement, intervals }) =>
  renderRateEstimate(agreement.score, intervals.score, formatCount(agreement.n, "pair"));

/** Render each field's statistics and confusion matrix. A column without any value is omitted. */
export function renderAgreementReport({ agreement, intervals, calibration, confusion }) {
  const createStatisticRenderer = (statistic, formatValue) => (row) => {
    const interval = intervals.fields[row.field]?.[statistic];
    return [
      formatValue(row[statistic]),
      interval && renderNote(formatInterval(interval, formatValue)),
    ];
  };
  const columns = {
    Field: (row) => row.field,
    Agreement: (row) =>
      renderRateEstimate(row.score, intervals.fields[row.field]?.score, formatCount(row.n, "pair")),
    "Accuracy #": createStatisticRenderer("accuracy", formatPercent),
    "Cohen's kappa #": createStatisticRenderer("kappa", formatDecimal),
    "Mean error #": createStatisticRenderer("mean_absolute_error", formatDecimal),
    "Rank correlation #": createStatisticRenderer("spearman", formatDecimal),
    "Calibration error #": (row) =>
      formatDecimal(calibration[row.field]?.expected_calibration_error),
  };
  const rows = Object.values(agreement.fields);
  const hasValues = ([, renderCell]) =>
    rows.some((row) => [renderCell(row)].flat()[0] !== MISSING_VALUE);
  const matrices = Object.entries(confusion).filter(([, cells]) => cells.length);
  return [
    renderTable(rows, Object.fromEntries(Object.entries(columns).filter(hasValues))),
    h(
      "div.row.matrices",
      matrices.map(([field, cells]) => renderConfusionMatrix(field, cells)),
    ),
  ];
}

/** Render a confusion matrix with people's values as rows and the judge's values as columns. */
function renderConfusionMatrix(field, cells) {
  const formatValue = (value) => String(value ?? MISSING_VALUE);
  const values = [...new Set(cells.flatMap((cell) => [cell.people, cell.judge]))];
  values.sort((a, b) => formatValue(a).localeCompare(formatValue(b), "en", { numeric: true }));
  const maxCount = Math.max(...cells.map((cell) => cell.count));
  const renderCell = (peopleValue, judgeValue) => {
    const count = cells.find(
      (cell) => cell.people === peopleValue && cell.judge === judgeValue,
    )?.count;
    const opacityPercent = count ? 6 + (40 * count) / maxCount : 0;
    const background = `color-mix(in srgb, var(--accent) ${opacityPercent}%, transparent)`;
    const selector = peopleValue === judgeValue ? "td.diagonal" : "td";
    return setStyles(h(selector, count ? formatInteger(count) : ""), { background });
  };
  const headerRow = h(
    "tr",
    h("td"),
    values.map((value) => h("th", { scope: "col" }, formatValue(value))),
  );
  const renderRow = (peopleValue) =>
    h(
      "tr",
      h("th", { scope: "row" }, formatValue(peopleValue)),
      values.map((judgeValue) => renderCell(peopleValue, judgeValue)),
    );
  const caption = h("caption", h("strong", field), ": people's answer down, the judge's across");
  return h("table.matrix", caption, h("thead", headerRow), h("tbody", values.map(renderRow)));
}
