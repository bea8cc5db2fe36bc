// The list of rules, and the formatting that it shares with the view of one rule.

import { fetchJson } from "../api.js";
import {
  PAGE_SIZE,
  renderBadge,
  renderCard,
  renderCurlCommand,
  renderEmptyState,
  renderHeading,
  renderLink,
  renderNote,
  renderPagination,
  renderTable,
} from "../components.js";
import { formatDollars, formatDuration, formatInteger, formatPercent } from "../format.js";
import { renderStackedBar } from "../indicators.js";
import { buildHref, encodePath } from "../router.js";
import { renderJudgeLinks } from "./judges.js";

/** Render a badge that shows whether `rule` is active or paused. */
export const renderRuleState = (rule) => renderBadge(rule.paused ? "paused" : "active");

/** Format a rule's sample rate: "Every turn", or "10.0% of threads". */
export const formatSampleRate = ({ sample_rate: sampleRate, on: targetKind }) =>
  sampleRate === 1 ? `Every ${targetKind}` : `${formatPercent(sampleRate)} of ${targetKind}s`;

/** Format the `amount` spent and, if the budget has one, its `limit`: "$1.50 of $5". */
export const formatBudgetUsage = (amount, limit, formatAmount) =>
  limit === null || limit === undefined
    ? formatAmount(amount)
    : `${formatAmount(amount)} of ${formatAmount(limit)}`;

/** Format the length of a rule's budget period as a caption. Without a budget, it is one day. */
export const formatBudgetPeriod = ({ budget }) =>
  `in this period of ${formatDuration(budget?.period ?? "P1D")}`;

async function renderRuleList({ query }) {
  const page = await fetchJson("/rules", { cursor: query.cursor, limit: PAGE_SIZE });
  const heading = renderHeading("Rules", {
    description: "Which live turns and threads are judged, and at what cost.",
  });
  if (!page.items.length) {
    const hint =
      "A rule has judges rate the agent's work as it happens. With a judge named completion:";
    const command = renderCurlCommand("PUT", "/rules/sample", {
      judges: ["completion"],
      on: "thread",
      sample_rate: 0.1,
    });
    return [heading, renderEmptyState("No rules yet", hint, command)];
  }
  const columns = {
    Rule: (rule) => [
      renderLink(buildHref(encodePath`/rules/${rule.name}`), rule.name),
      " ",
      renderRuleState(rule),
      renderNote(formatSampleRate(rule), rule.filter && ", filtered"),
    ],
    Judges: (rule) => renderJudgeLinks(rule.judges),
    Outcomes: (rule) => renderStackedBar(rule.counts),
    "Evaluations #": (rule) => [
      formatBudgetUsage(rule.spending.evaluations, rule.budget?.max_evaluations, formatInteger),
      renderNote(formatBudgetPeriod(rule)),
    ],
    "Spent #": (rule) => [
      formatBudgetUsage(rule.spending.cost, rule.budget?.max_cost, formatDollars),
      renderNote(`${formatDollars(rule.total_cost)} in all`),
    ],
  };
  return [heading, renderCard(null, {}, renderTable(page.items, columns), renderPagination(page))];
}

export default { path: "/rules", render: renderRuleList, refreshSeconds: 5 };
