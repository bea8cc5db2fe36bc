// The view of one rule: its counts, spending, definition and outcome for each turn.

import { fetchJson } from "../api.js";
import {
  PAGE_SIZE,
  renderBadge,
  renderCard,
  renderCode,
  renderDetails,
  renderHeading,
  renderLink,
  renderPagination,
  renderProperties,
  renderStatistics,
  renderStatusTabs,
  renderTable,
  renderUserText,
} from "../components.js";
import {
  formatCount,
  formatDollars,
  formatDuration,
  formatInteger,
  formatSeconds,
  formatTimestamp,
} from "../format.js";
import { buildHref, buildThreadHref, encodePath } from "../router.js";
import { renderJudgeLinks } from "./judges.js";
import {
  formatBudgetPeriod,
  formatBudgetUsage,
  formatSampleRate,
  renderRuleState,
} from "./rules.js";

async function renderRule({ name, query }) {
  const rulePath = encodePath`/rules/${name}`;
  const [rule, page] = await Promise.all([
    fetchJson(rulePath),
    fetchJson(`${rulePath}/outcomes`, {
      status: query.status,
      cursor: query.cursor,
      limit: PAGE_SIZE,
    }),
  ]);
  const { spending, budget, counts, last_error: lastError } = rule;
  const columns = {
    Thread: (outcome) =>
      renderLink(buildThreadHref(outcome.workspace_id, outcome.thread_id), outcome.thread_id),
    Workspace: (outcome) => outcome.workspace_id,
    "Turn ended": (outcome) => formatTimestamp(outcome.ended_at),
    Outcome: (outcome) => renderBadge(outcome.status),
    Why: renderOutcomeReason,
  };
  return [
    renderHeading(rule.name, {
      backLink: { text: "Rules", href: buildHref("/rules") },
      aside: renderRuleState(rule),
    }),
    renderStatistics({
      Judged: [
        formatInteger(counts.judged),
        `${formatCount(rule.total_evaluations, "evaluation")} in all`,
      ],
      Queued: [
        formatInteger(counts.queued),
        rule.lag ? `the oldest for ${formatSeconds(rule.lag)}` : "none is overdue",
      ],
      Evaluations: [
        formatBudgetUsage(spending.evaluations, budget?.max_evaluations, formatInteger),
        formatBudgetPeriod(rule),
      ],
      Spent: [
        formatBudgetUsage(spending.cost, budget?.max_cost, formatDollars),
        `${formatDollars(rule.total_cost)} in all`,
      ],
    }),
    renderCard(
      "Definition",
      {},
      renderProperties({
        Judges: renderJudgeLinks(rule.judges),
        Sample: formatSampleRate(rule),
        "Turns that are": rule.outcomes.join(", "),
        Workspaces: rule.workspaces?.join(", ") ?? "All",
        Filter: rule.filter && renderCode(rule.filter),
        "Once quiet for": rule.quiet_for && (formatDuration(rule.quiet_for) || "0 seconds"),
        Since: formatTimestamp(rule.since),
        "Writes verdicts back": rule.write_back ? "Yes" : "No",
      }),
    ),
    renderCard(
      "Outcomes",
      {
        aside: renderStatusTabs(counts),
        description:
          lastError &&
          `The latest failure, on ${formatTimestamp(lastError.updated_at)}: ${lastError.reason}`,
      },
      renderTable(page.items, columns, "Nothing yet. Turns appear here as they end."),
      renderPagination(page),
    ),
  ];
}

/** Render an outcome's reason, and each judge's raw response that could not be parsed. */
function renderOutcomeReason({ reason, results }) {
  const rawResponses = results
    .filter((result) => result.raw)
    .map(({ judge, raw }) => renderDetails(`What ${judge} answered`, renderUserText(raw)));
  return [reason, rawResponses];
}

export default { path: "/rules/:name", render: renderRule, refreshSeconds: 5 };
