// One experiment item: the candidate's output for an example, and the judges' verdicts on it.

import {
  renderBadge,
  renderDetails,
  renderFields,
  renderNote,
  renderUserText,
} from "../components.js";
import { h } from "../dom.js";
import { formatJson } from "../format.js";

/** Render a replay's reply, questions, artifact changes, proposals and tool calls. */
export function renderReplayOutput({ status, output }) {
  const renderAction = (summary, text) => renderDetails(summary, renderUserText(text));
  return [
    status !== "completed" && renderBadge(status),
    output?.message && renderUserText(output.message),
    output?.questions.map((question) => renderAction("Asked someone", formatJson(question.asked))),
    output?.changes.map(({ kind, text }) => renderAction(`Wrote ${kind}`, text)),
    output?.proposals.map(({ change, action }) =>
      renderAction("Proposed a change", formatJson(change ?? action)),
    ),
    output?.tool_calls.map((call) => renderAction(`Called ${call.tool}`, call.arguments)),
  ];
}

/** Render each judge's verdict on a replay, followed by the errors of the replay and its judges. */
export function renderReplayVerdicts({ verdicts, errors }) {
  return [
    verdicts.map(({ judge, value }) => h("div", renderNote(judge), renderFields(value))),
    errors.map(({ judge, detail }) =>
      h("div", renderNote(judge ?? "The replay"), h("p.error-message", detail)),
    ),
  ];
}
