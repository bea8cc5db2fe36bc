// The `<rate-chart plot="…">` element: a Chart.js line chart of rates over time.
//
// `plot` is JSON: `{ periods: [{ name, provisional }], lines: [{ name, points }] }`, where a point
// is `{ rate, interval, ratio, href }`. The first line's confidence interval is drawn as a band.

import { h, setStyles } from "./dom.js";
import { formatDecimal, formatInterval, formatPercent } from "./format.js";
import "./vendor/chart.js/chart.umd.min.js";

const DARK_MODE_QUERY = matchMedia("(prefers-color-scheme: dark)");
const MAX_POINT_MARKERS = 45;

/** Render a `<rate-chart>` of `plot`, with `description` as its accessible name. */
export function renderRateChart(description, plot) {
  return h("rate-chart", { role: "img", "aria-label": description, plot: JSON.stringify(plot) });
}

/** Draws into a shadow root, so that `patchChildren` changes only the `plot` attribute. */
class RateChart extends HTMLElement {
  static observedAttributes = ["plot"];
  #chart = null;
  #handleColorSchemeChange = () => this.#updateChart();

  connectedCallback() {
    const canvas = h("canvas");
    const container = setStyles(h("div", canvas), { position: "relative", height: "100%" });
    (this.shadowRoot ?? this.attachShadow({ mode: "open" })).replaceChildren(container);
    this.#chart = new Chart(canvas, { type: "line", plugins: [PROVISIONAL_SHADING_PLUGIN] });
    DARK_MODE_QUERY.addEventListener("change", this.#handleColorSchemeChange);
    this.#updateChart();
  }

  disconnectedCallback() {
    DARK_MODE_QUERY.removeEventListener("change", this.#handleColorSchemeChange);
    this.#chart.destroy();
    this.#chart = null;
  }

  attributeChangedCallback() {
    if (this.#chart) this.#updateChart();
  }

  #updateChart() {
    const plot = JSON.parse(this.getAttribute("plot"));
    const style = getComputedStyle(this);
    const getColor = (name) => style.getPropertyValue(`--${name}`).trim();
    Chart.defaults.font.family = style.fontFamily;
    this.#chart.data = {
      labels: plot.periods.map(({ name }) => name),
      datasets: buildDatasets(plot, getColor),
    };
    this.#chart.options = buildOptions(plot, getColor);
    this.#chart.update();
  }
}

/** Build a Chart.js dataset for each line, and two for the bounds of the confidence band. */
function buildDatasets({ periods, lines }, getColor) {
  const isProvisional = (index) => periods[index]?.provisional;
  const buildLine = ({ name, points }, lineIndex) => {
    const isPrimary = lineIndex === 0;
    const color = getColor(isPrimary ? "series-color" : `evaluator-${lineIndex}`);
    const hasRate = (index) => (points[index]?.rate ?? null) !== null;
    // A point without neighbours is on no line segment, so it is invisible without a marker.
    const isIsolated = (index) => !hasRate(index - 1) && !hasRate(index + 1);
    const hasMarker = (index) =>
      (isPrimary && points.length <= MAX_POINT_MARKERS) || isIsolated(index);
    return {
      label: name,
      points,
      data: points.map(({ rate }) => rate),
      borderColor: color,
      borderWidth: isPrimary ? 2 : 1.25,
      clip: false,
      pointRadius: ({ dataIndex }) =>
        hasMarker(dataIndex) ? (isProvisional(dataIndex) ? 3 : 1.5) : 0,
      pointHoverRadius: 4,
      pointBackgroundColor: ({ dataIndex }) =>
        isProvisional(dataIndex) ? getColor("surface") : color,
      segment: {
        borderDash: ({ p1DataIndex }) => (isProvisional(p1DataIndex) ? [3, 3] : undefined),
      },
    };
  };
  const buildBound = (bound) => ({
    data: lines[0].points.map(({ interval }) => interval?.[bound] ?? null),
    borderWidth: 0,
    pointRadius: 0,
    pointHoverRadius: 0,
    backgroundColor: `${getColor("series-color")}26`,
  });
  return [...lines.map(buildLine), buildBound("low"), { ...buildBound("high"), fill: "-1" }];
}

/** Build the Chart.js options: axes, tooltips, and a click handler that opens a point's list. */
function buildOptions({ periods, lines }, getColor) {
  const ticks = { color: getColor("text-muted"), font: { size: 11 } };
  const formatTooltipLabel = ({ dataset, dataIndex }) => {
    const { rate, interval, ratio } = dataset.points[dataIndex];
    return [`${dataset.label}: ${formatPercent(rate)}`, `${formatInterval(interval)}, ${ratio}`];
  };
  const formatTooltipTitle = ([item]) =>
    item && item.label + (periods[item.dataIndex].provisional ? " (provisional)" : "");
  return {
    animation: false,
    maintainAspectRatio: false,
    layout: { padding: { right: 6 } },
    interaction: { mode: "index", intersect: false },
    onClick: (_, [nearest]) => nearest && location.assign(lines[0].points[nearest.index].href),
    scales: {
      x: {
        grid: { display: false },
        border: { display: false },
        ticks: { ...ticks, maxRotation: 0, maxTicksLimit: 5, autoSkipPadding: 16 },
      },
      y: {
        min: 0,
        suggestedMax: 0.1,
        border: { display: false },
        grid: { color: getColor("border"), drawTicks: false },
        ticks: {
          ...ticks,
          padding: 6,
          maxTicksLimit: 6,
          callback: (rate) => `${formatDecimal(rate * 100)}%`,
        },
      },
    },
    plugins: {
      legend: { display: false },
      provisionalShading: {
        color: `${getColor("text-muted")}24`,
        provisionalFlags: periods.map((period) => period.provisional),
      },
      tooltip: {
        displayColors: false,
        filter: ({ dataset, raw }) => dataset.points && raw !== null,
        callbacks: { title: formatTooltipTitle, label: formatTooltipLabel },
      },
    },
  };
}

/** A Chart.js plugin that shades the background of each provisional period. */
const PROVISIONAL_SHADING_PLUGIN = {
  id: "provisionalShading",
  beforeDatasetsDraw({ ctx, chartArea, scales }, _, { color, provisionalFlags = [] }) {
    const halfPeriodWidth = chartArea.width / Math.max(provisionalFlags.length - 1, 1) / 2;
    ctx.save();
    ctx.fillStyle = color;
    provisionalFlags.forEach((isProvisional, index) => {
      const center = scales.x.getPixelForValue(index);
      const left = Math.max(center - halfPeriodWidth, chartArea.left);
      const right = Math.min(center + halfPeriodWidth, chartArea.right);
      if (isProvisional) ctx.fillRect(left, chartArea.top, right - left, chartArea.height);
    });
    ctx.restore();
  },
};

customElements.define("rate-chart", RateChart);
