// The view of two versions of an artifact side by side, with the changed words highlighted.

import { fetchJson } from "../api.js";
import { joinParts, renderCard, renderHeading, renderNote, renderUserText } from "../components.js";
import { h } from "../dom.js";
import { formatActor, formatTimestamp } from "../format.js";
import { buildThreadHref, encodePath } from "../router.js";
import "../vendor/diff/diff.min.js";

const DIFF_TIMEOUT_MS = 1000;

/**
 * Render the diff from version `query.from` to version `query.to`. `from` defaults to the previous
 * version. With `query.proposed`, the old text is what was proposed for `from`, before amendments.
 */
async function renderArtifactDiff({ workspaceId, artifactId, query }) {
  const fetchVersion = (number) =>
    fetchJson(encodePath`/workspaces/${workspaceId}/artifacts/${artifactId}/versions/${number}`);
  const newNumber = query.to ?? 1;
  const oldNumber = Number(query.from ?? newNumber - 1);
  const [oldVersion, newVersion] = await Promise.all([
    oldNumber > 0 ? fetchVersion(oldNumber) : null,
    fetchVersion(newNumber),
  ]);
  const oldText = oldVersion && (query.proposed ? oldVersion.proposed_text : oldVersion.text);
  const chunks = computeDiff(oldText ?? "", newVersion.text ?? "");
  const threadId = newVersion.thread_id ?? oldVersion?.thread_id;
  const isAmended = newVersion.proposed_text !== null;
  return [
    renderHeading(`${newVersion.kind}, version ${newVersion.version}`, {
      backLink: threadId && { text: "Its thread", href: buildThreadHref(workspaceId, threadId) },
      description: joinParts([workspaceId, artifactId]),
    }),
    h(
      "div.columns.diff",
      oldVersion &&
        renderDiffPane({
          title: query.proposed ? "As proposed" : `Before: version ${oldNumber}`,
          author: oldVersion.author,
          timestamp: oldVersion.at,
          isTextKnown: oldText !== null,
          chunks: chunks.filter((chunk) => !chunk.added),
          highlightTag: "del",
        }),
      renderDiffPane({
        title: `After: version ${newNumber}`,
        author: isAmended ? newVersion.actor : newVersion.author,
        timestamp: newVersion.at,
        isTextKnown: newVersion.text !== null,
        chunks: chunks.filter((chunk) => !chunk.removed),
        highlightTag: "ins",
      }),
    ),
  ];
}

/** Render one version's card, wrapping its changed `chunks` in `highlightTag` elements. */
function renderDiffPane({ title, author, timestamp, isTextKnown, chunks, highlightTag }) {
  const isChanged = (index) => chunks[index]?.added || chunks[index]?.removed;
  // A space between two changed words is highlighted too, so that the highlight is continuous.
  const isHighlighted = (value, index) =>
    isChanged(index) || (value === " " && isChanged(index - 1) && isChanged(index + 1));
  const nodes = chunks.map(({ value }, index) =>
    isHighlighted(value, index) ? h(highlightTag, value) : value,
  );
  return renderCard(
    title,
    { description: joinParts([formatActor(author), formatTimestamp(timestamp)]) },
    isTextKnown ? renderUserText(nodes) : renderNote("This version's text is not known."),
  );
}

/** Diff two texts by words. On a timeout, diff by lines, and then treat all text as replaced. */
function computeDiff(oldText, newText) {
  const options = { timeout: DIFF_TIMEOUT_MS };
  const fullReplacement = [
    { value: oldText, removed: true },
    { value: newText, added: true },
  ];
  return (
    Diff.diffWordsWithSpace(oldText, newText, options) ??
    Diff.diffLines(oldText, newText, options) ??
    fullReplacement
  );
}

export default {
  path: "/workspaces/:workspaceId/artifacts/:artifactId",
  render: renderArtifactDiff,
  refreshSeconds: 0,
};
