// The list of the agent's revisions that a count on the overview links to.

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
import { formatPercent, formatTimestamp } from "../format.js";
import { buildDiffHref, buildThreadHref } from "../router.js";

const OUTCOME_LABELS = {
  "": "All",
  rewritten: "Rewritten",
  kept: "Kept",
  rejected: "Rejected proposals",
  unmeasured: "Unmeasured",
};

async function renderRevisionList({ query }) {
  return [
    renderHeading("The agent's revisions", {
      backLink: buildOverviewBackLink(query),
      aside: renderTabs("outcome", OUTCOME_LABELS),
    }),
    renderFilterChips(query, ["since", "until"]),
    await renderRevisionTable(query).catch(renderClientError),
  ];
}

async function renderRevisionTable(query) {
  const page = await fetchJson("/measures/revisions", {
    ...getFilters(query),
    ...pickProperties(query, ["outcome", "cursor"]),
    limit: PAGE_SIZE,
  });
  const timeZone = resolveTimeZone(query.tz);
  const columns = {
    Revision: renderRevisionLink,
    Workspace: (revision) => revision.workspace_id,
    Written: (revision) => formatTimestamp(revision.at, timeZone),
    Outcome: (revision) => renderBadge(revision.outcome),
    "Changed #": (revision) => formatPercent(revision.share_changed),
    Thread: (revision) =>
      revision.thread_id &&
      renderLink(buildThreadHref(revision.workspace_id, revision.thread_id), "Open thread"),
  };
  const table = renderTable(page.items, columns, "No revision fits these filters.");
  return renderCard(null, {}, table, renderPagination(page));
}

/** Render a link to the diff of a person's edit of `revision`, or else of the agent's change. */
function renderRevisionLink(revision) {
  const kind = revision.artifact_kind ?? revision.artifact_id;
  if (revision.version === null) return `${kind}, proposed`;
  const versions = revision.edit_version
    ? { from: revision.version, to: revision.edit_version, proposed: revision.as_proposed || null }
    : { to: revision.version };
  const href = buildDiffHref(revision.workspace_id, revision.artifact_id, versions);
  return renderLink(href, `${kind}, version ${revision.version}`);
}

export default { path: "/revisions", render: renderRevisionList, refreshSeconds: 60 };
