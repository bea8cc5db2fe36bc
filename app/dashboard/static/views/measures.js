// The overview: the three measures as charts, as a breakdown and as a table of periods.

import { fetchJson } from "../api.js";
import {
  joinParts,
  renderBadge,
  renderClientError,
  renderDetails,
  renderDownloadButton,
  renderHeading,
  renderTable,
} from "../components.js";
import { h } from "../dom.js";
import {
  parseOverviewQuery,
  renderFilterChips,
  renderFilterControls,
  resolveTimeZone,
} from "../filters.js";
import { createPeriodFormatter, formatTimestamp } from "../format.js";
import { buildRateColumns } from "../rates.js";
import { renderBreakdown } from "./breakdown.js";
import { renderMeasureCards } from "./measure-cards.js";
import { renderWelcomePage } from "./welcome.js";

const MAX_WORKSPACES = 200;
const MAX_PERIOD_ROWS = 400;

async function renderOverview({ query }) {
  const { items: workspaces } = await fetchJson("/workspaces", { limit: MAX_WORKSPACES });
  if (!workspaces.some((workspace) => workspace.head_seq)) return renderWelcomePage();
  const selection = parseOverviewQuery(query, workspaces);
  return [
    h(
      "div.space-between.overview",
      renderHeading("Measures"),
      renderFilterControls(query, selection, workspaces),
    ),
    renderFilterChips(query),
    await renderMeasures(query, selection, workspaces).catch(renderClientError),
  ];
}

/** Fetch and render the part of the overview below the filter controls. */
async function renderMeasures(query, { filters, interval }, workspaces) {
  const [totals, series, breakdown] = await Promise.all([
    fetchJson("/measures", filters),
    fetchJson("/measures/series", { ...filters, interval }),
    renderBreakdown(query, filters, workspaces).catch(renderClientError),
  ]);
  const timeZone = resolveTimeZone(filters.tz);
  const formatPeriod = createPeriodFormatter(interval, timeZone);
  const lastIndex = series.items.length - 1;
  const periods = series.items.map((period, index) => ({
    ...period,
    name: formatPeriod(period.start),
    // The first and last periods may extend beyond `since` and `until`, so clamp them.
    filters: {
      ...filters,
      since: (index === 0 && filters.since) || period.start,
      until: (index === lastIndex && filters.until) || period.end,
    },
  }));
  const freshness = joinParts([
    totals.as_of && `As of ${formatTimestamp(totals.as_of, timeZone)} (${filters.tz})`,
    !totals.settled && "the newest events are still being counted",
  ]);
  return [
    renderMeasureCards(totals, periods, filters),
    h(
      "div.space-between.legend",
      h(
        "div.row",
        h("span.legend-item.band", "95% interval"),
        h("span.legend-item.provisional", "Provisional: may still change"),
      ),
      h("span", freshness),
    ),
    breakdown,
    renderPeriodTable(periods, filters, interval),
  ];
}

function renderPeriodTable(periods, filters, interval) {
  const columns = {
    Period: (period) => [period.name, " ", period.provisional && renderBadge("provisional")],
    ...buildRateColumns((period) => period.filters),
  };
  const truncationNotice =
    periods.length > MAX_PERIOD_ROWS
      ? `The latest ${MAX_PERIOD_ROWS} are here, and all are in the file.`
      : "";
  const csvButton = renderDownloadButton("Download CSV", "measures.csv", "/measures/series.csv", {
    ...filters,
    interval,
  });
  const rows = periods.slice(-MAX_PERIOD_ROWS).reverse();
  return h(
    "section.card",
    renderDetails(
      `Each ${interval} as a table`,
      h("div.space-between", csvButton, truncationNotice),
      renderTable(rows, columns),
    ),
  );
}

export default { path: "/measures", render: renderOverview };
