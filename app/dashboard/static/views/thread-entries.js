// Renders events and verdicts as the list items of a conversation.

import {
  joinParts,
  renderBadge,
  renderDetails,
  renderFields,
  renderLink,
  renderNote,
  renderUserText,
} from "../components.js";
import { h } from "../dom.js";
import {
  formatActor,
  formatDollars,
  formatIdentifier,
  formatJson,
  formatPercent,
  formatReference,
  formatSeconds,
  formatTimeOfDay,
} from "../format.js";
import { buildDiffHref } from "../router.js";
import { buildJudgeHref } from "./judges.js";

const ROLES_BY_ACTOR_KIND = { user: "person", agent: "agent", external_agent: "agent" };
const HIDDEN_EVENT_TYPES = ["thread_created", "focus_changed", "run_started"];

const renderActorAndTime = ({ actor, ts }) => [
  h("strong", formatActor(actor)),
  " ",
  formatTimeOfDay(ts),
];

function renderMessage(envelope, content) {
  const role = ROLES_BY_ACTOR_KIND[envelope.actor.kind] ?? "system";
  return h(`li.message.${role}`, h("p.byline", renderActorAndTime(envelope)), content);
}

/** Render the name of an envelope's actor, followed by `description`. */
const renderActivity = ({ actor }, ...description) =>
  h("li.activity", formatActor(actor), " ", description);

/** Render a conversation entry that shows `summary`, and expands to show the JSON `value`. */
export const renderCollapsedEntry = (summary, value) =>
  h("li.activity", renderDetails(summary, renderUserText(formatJson(value))));

/** Create the renderer of an event that writes an artifact version. It links to the diff. */
const createVersionRenderer = (verb) => (event, envelope, workspaceId) => {
  const href = buildDiffHref(workspaceId, event.artifact_id, { to: event.version });
  return renderActivity(
    envelope,
    `${verb} `,
    renderLink(href, `${event.kind}, version ${event.version}`),
  );
};

// A renderer takes `(event, envelope, workspaceId)`, and returns a list item or `false` for none.
const RENDERERS_BY_EVENT_TYPE = {
  message_posted: (event, envelope) =>
    renderMessage(envelope, renderUserText(formatJson(event.content))),
  artifact_created: createVersionRenderer("created"),
  artifact_changed: createVersionRenderer("wrote"),
  artifact_archived: (event, envelope) => renderActivity(envelope, `archived ${event.kind}`),
  thread_mode_changed: (event, envelope) =>
    renderActivity(envelope, `set the mode to ${event.mode}`),
  tool_called: (event, { actor }) =>
    renderCollapsedEntry(`${formatActor(actor)} called ${event.tool_name}`, event.args_summary),
  tool_returned: (event) =>
    event.status !== "ok" &&
    renderCollapsedEntry(["The tool ", renderBadge("failed")], event.summary),
  proposal_created: ({ change, rationale }, { actor }) =>
    renderCollapsedEntry(
      `${formatActor(actor)} proposed a change${rationale ? `: ${rationale}` : ""}`,
      change,
    ),
  proposal_resolved: (event, envelope, workspaceId) => {
    const versions = { from: event.version, to: event.version, proposed: true };
    return renderActivity(
      envelope,
      renderBadge(event.decision === "accept" ? "accepted" : "rejected"),
      " the proposal",
      event.changes && [
        " ",
        renderLink(buildDiffHref(workspaceId, event.artifact_id, versions), "with changes"),
      ],
      event.reason && `: ${event.reason}`,
    );
  },
  run_paused: ({ requests }, envelope) => {
    const renderRequest = ({ kind, tool_name: toolName, args }) =>
      renderUserText(
        kind === "approval"
          ? `May I call ${toolName}? ${formatJson(args)}`
          : formatJson(args?.question ?? args),
      );
    return renderMessage(envelope, requests.map(renderRequest));
  },
  deferred_answered: ({ answer, approved }, envelope) =>
    typeof approved === "boolean"
      ? renderActivity(envelope, approved ? "approved the call" : "refused the call")
      : renderMessage(envelope, renderUserText(formatJson(answer))),
  run_ended: ({ status, error, reason }) =>
    status !== "completed" &&
    h("li.activity", "The turn ", renderBadge(status), " ", error ?? reason),
  feedback_given: (event, envelope) => {
    const kind = envelope.actor.kind === "evaluator" ? "verdict" : "feedback";
    return renderAssessment(kind, renderActorAndTime(envelope), event);
  },
};

/**
 * Render an envelope as a conversation entry, or return `false` if its event is not displayed.
 * An unknown or malformed event is rendered as raw JSON.
 */
export function renderEnvelope(workspaceId, envelope) {
  const { event } = envelope;
  if (HIDDEN_EVENT_TYPES.includes(event.type)) return false;
  const renderRawEvent = () => renderCollapsedEntry(formatIdentifier(event.type), event);
  if (!Object.hasOwn(RENDERERS_BY_EVENT_TYPE, event.type)) return renderRawEvent();
  try {
    return RENDERERS_BY_EVENT_TYPE[event.type](event, envelope, workspaceId);
  } catch {
    return renderRawEvent();
  }
}

/** Render a judge's verdict as a conversation entry, with its confidence, latency and cost. */
export function renderVerdict(verdict) {
  const judgeHref = buildJudgeHref(formatReference(verdict.evaluator, verdict.version));
  const confidences = Object.entries(verdict.confidence).map(
    ([field, confidence]) => `${formatPercent(confidence)} sure of ${field}`,
  );
  const metadata = joinParts([
    ...confidences,
    verdict.answered_by && `answered by ${verdict.answered_by}`,
    verdict.latency && formatSeconds(verdict.latency),
    verdict.cost && formatDollars(verdict.cost),
    verdict.truncated && "its input was cut to fit",
    verdict.rejection && `the workspace refused it: ${verdict.rejection}`,
  ]);
  const author = h("strong", renderLink(judgeHref, verdict.evaluator));
  return renderAssessment("verdict", author, verdict, renderNote(metadata));
}

/** Render a person's feedback or an evaluator's verdict. `kind` is "feedback" or "verdict". */
function renderAssessment(kind, author, { feedback_type: feedbackType, target, value }, footer) {
  const subject = ` · ${feedbackType} of the ${target.kind}`;
  const byline = h("p.byline", h("span.assessment-kind", kind), author, subject);
  return h(`li.assessment.${kind}`, byline, renderFields(value), footer);
}
