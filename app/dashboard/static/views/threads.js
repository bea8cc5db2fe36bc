// The list of threads that a count on the overview links to.

import { fetchJson } from "../api.js";
import {
  PAGE_SIZE,
  renderBadge,
  renderCard,
  renderClientError,
  renderHeading,
  renderLink,
  renderPagination,
  renderTable,
  renderTabs,
} from "../components.js";
import {
  buildOverviewBackLink,
  getFilters,
  pickProperties,
  renderFilterChips,
  resolveTimeZone,
} from "../filters.js";
import { formatTimestamp, MISSING_VALUE } from "../format.js";
import { buildThreadHref } from "../router.js";

const THREAD_FILTER_PARAMETERS = ["last_turn", "completed", "evaluator"];
const OUTCOME_LABELS = {
  "": "All",
  dropped: "Dropped",
  no_reply: "No reply",
  unresolved_proposal: "Proposal unanswered",
  continued: "Continued",
  pending: "Too soon to tell",
};

async function renderThreadList({ query }) {
  return [
    renderHeading("Threads", {
      backLink: buildOverviewBackLink(query),
      aside: renderTabs("outcome", OUTCOME_LABELS),
    }),
    renderFilterChips(query, ["since", "until", ...THREAD_FILTER_PARAMETERS]),
    await renderThreadTable(query).catch(renderClientError),
  ];
}

async function renderThreadTable(query) {
  const page = await fetchJson("/measures/threads", {
    ...getFilters(query),
    ...pickProperties(query, ["outcome", "cursor", ...THREAD_FILTER_PARAMETERS]),
    limit: PAGE_SIZE,
  });
  const timeZone = resolveTimeZone(query.tz);
  const columns = {
    Thread: (thread) =>
      renderLink(
        buildThreadHref(thread.workspace_id, thread.thread_id),
        thread.title || thread.thread_id,
      ),
    Workspace: (thread) => thread.workspace_id,
    Started: (thread) => formatTimestamp(thread.started_at, timeZone),
    Outcome: (thread) => renderBadge(thread.outcome),
    "Last turn": (thread) => thread.last_turn,
    "Completed, as people say": ({ completed }) =>
      completed === null ? MISSING_VALUE : completed ? "yes" : "no",
  };
  const table = renderTable(page.items, columns, "No thread fits these filters.");
  return renderCard(null, {}, table, renderPagination(page));
}

export default { path: "/threads", render: renderThreadList, refreshSeconds: 60 };
