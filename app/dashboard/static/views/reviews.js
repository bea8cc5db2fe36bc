// The list of reviews.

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
import { h } from "../dom.js";
import { formatCount, formatInteger, formatTimestamp } from "../format.js";
import { renderStackedBar } from "../indicators.js";
import { buildHref, encodePath } from "../router.js";

/** Render a review's item counts as a stacked bar, with the number of items still open. */
export function renderReviewProgress(counts) {
  const { labelled, skipped } = counts;
  const openCount = counts.held + counts.waiting;
  return h(
    "div.review-progress",
    renderStackedBar({ labelled, skipped }, labelled + skipped + openCount),
    renderNote(`${formatInteger(openCount)} to go`),
  );
}

async function renderReviewList({ query }) {
  const page = await fetchJson("/reviews", { cursor: query.cursor, limit: PAGE_SIZE });
  const heading = renderHeading("Reviews", {
    description: "People label a random sample, which corrects a judge's rate for its bias.",
  });
  if (!page.items.length) {
    const hint = "An admin draws one from what a judge rated:";
    const command = renderCurlCommand("POST", "/reviews", { judge: "completion", size: 100 });
    return [heading, renderEmptyState("No reviews yet", hint, command)];
  }
  const columns = {
    Review: (review) => [
      renderLink(
        buildHref(encodePath`/reviews/${review.id}`),
        `${review.feedback_type.name} of ${formatCount(review.size, review.on)}`,
      ),
      " ",
      review.simulated && renderBadge("simulated"),
      renderNote(
        `Drawn ${formatTimestamp(review.created_at)} from ${formatInteger(review.population)}`,
      ),
    ],
    Judge: (review) => [review.judge, renderNote(`version ${review.version}`)],
    Progress: (review) => renderReviewProgress(review.counts),
  };
  return [heading, renderCard(null, {}, renderTable(page.items, columns), renderPagination(page))];
}

export default { path: "/reviews", render: renderReviewList };
