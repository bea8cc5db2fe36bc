// The view of one thread: its conversation, with feedback and verdicts inline, and its turns.

import { ApiError, fetchAllItems, fetchJson } from "../api.js";
import {
  joinParts,
  PAGE_SIZE,
  renderBadge,
  renderCard,
  renderEmptyMessage,
  renderHeading,
  renderLink,
  renderNote,
  renderPagination,
} from "../components.js";
import { h } from "../dom.js";
import { formatTimestamp } from "../format.js";
import { buildHref, encodePath } from "../router.js";
import { renderEnvelope, renderVerdict } from "./thread-entries.js";

const EVENTS_PER_PAGE = 500;
const TIME_SEPARATOR_GAP_MS = 30 * 60_000;

async function renderThread({ workspaceId, threadId, query }) {
  const workspacePath = encodePath`/workspaces/${workspaceId}`;
  const [page, verdicts, turns] = await Promise.all([
    fetchJson(`${workspacePath}/events`, {
      thread_id: threadId,
      cursor: query.cursor,
      limit: EVENTS_PER_PAGE,
    }),
    fetchAllItems(`${workspacePath}/verdicts`, { thread_id: threadId }),
    fetchJson(`${workspacePath}/turns`, { thread_id: threadId, limit: PAGE_SIZE }),
  ]);
  const [firstEnvelope] = page.items;
  if (!firstEnvelope) {
    throw new ApiError(404, "There is no such thread here. It may have been erased.");
  }
  const title = firstEnvelope.event.type === "thread_created" && firstEnvelope.event.title;
  return [
    renderHeading(title || threadId, {
      backLink: { text: "Threads", href: buildHref("/threads", { workspace: workspaceId }) },
      description: joinParts([workspaceId, threadId]),
    }),
    h(
      "div.with-aside",
      renderCard(
        "Conversation",
        {},
        renderConversation(workspaceId, page, verdicts),
        renderPagination(page),
      ),
      renderCard(
        "Turns",
        { description: turns.next_cursor && `The latest ${PAGE_SIZE}` },
        renderTurnList(turns.items.toReversed()),
      ),
    ),
  ];
}

/**
 * Render a page of envelopes and their verdicts in `seq` order, with a timestamp after each long
 * gap. A verdict follows the last envelope that its judge read, and the envelope that wrote it back
 * to the log is omitted as a duplicate.
 */
function renderConversation(workspaceId, { items: envelopes, next_cursor: nextCursor }, verdicts) {
  const writeBackSeqs = new Set(verdicts.map((verdict) => verdict.envelope_seq));
  const isOnPage = ({ seq }) =>
    seq >= envelopes[0].seq && (!nextCursor || seq <= envelopes.at(-1).seq);
  const entries = [];
  let previousTime = 0;
  for (const envelope of envelopes.filter(({ seq }) => !writeBackSeqs.has(seq))) {
    const element = renderEnvelope(workspaceId, envelope);
    if (!element) continue;
    const time = new Date(envelope.ts);
    if (time - previousTime > TIME_SEPARATOR_GAP_MS) {
      entries.push({ seq: envelope.seq, element: h("li.separator", formatTimestamp(time)) });
    }
    entries.push({ seq: envelope.seq, element });
    previousTime = time;
  }
  for (const verdict of verdicts.filter(isOnPage)) {
    entries.push({ seq: verdict.seq, element: renderVerdict(verdict) });
  }
  const elements = entries.sort((a, b) => a.seq - b.seq).map(({ element }) => element);
  return h("ol.conversation", elements);
}

function renderTurnList(turns) {
  if (!turns.length) return renderEmptyMessage("The agent took no turn.");
  const renderRuleOutcome = ({ rule, status, reason }) =>
    h(
      "div",
      renderLink(buildHref(encodePath`/rules/${rule}`), rule),
      " ",
      renderBadge(status),
      status !== "judged" && renderNote(reason),
    );
  const renderTurn = (turn) => {
    const labelTexts = Object.entries(turn.labels).map(([name, value]) => `${name}: ${value}`);
    return h(
      "li",
      h(
        "div.space-between",
        h("strong", formatTimestamp(turn.started_at)),
        renderBadge(turn.status),
      ),
      renderNote(joinParts([turn.agent, ...labelTexts])),
      turn.rules.map(renderRuleOutcome),
    );
  };
  return h("ol.turns", turns.map(renderTurn));
}

export default { path: "/workspaces/:workspaceId/threads/:threadId", render: renderThread };
