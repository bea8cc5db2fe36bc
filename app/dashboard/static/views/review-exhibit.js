// A review item's `exhibit`: the thread or turn that the reviewer rates.

import {
  renderBadge,
  renderCard,
  renderDetails,
  renderNote,
  renderUserText,
} from "../components.js";
import { h } from "../dom.js";
import { capitalizeText } from "../format.js";
import { renderCollapsedEntry } from "./thread-entries.js";

const renderMessage = ({ role, text }) =>
  h(`li.message.${role}`, h("p.byline", h("strong", capitalizeText(role))), renderUserText(text));

const renderConversation = (...entries) => h("ol.conversation", entries);

function renderArtifact({ kind, text, text_before: previousText, archived }) {
  const isChanged = previousText !== null && previousText !== text;
  return renderCard(
    capitalizeText(kind),
    { aside: archived && renderBadge("archived") },
    text === null ? renderNote("Its text is not in the log.") : renderUserText(text),
    isChanged && renderDetails("Before this turn", renderUserText(previousText)),
  );
}

/**
 * Render an exhibit's conversation and artifacts. `targetKind` is "thread" or "turn". Messages that
 * precede the rated turn appear above a separator.
 */
export function renderExhibit(exhibit, targetKind) {
  const earlierMessages = exhibit.messages.filter((message) => !message.in_question);
  const ratedMessages = exhibit.messages.filter((message) => message.in_question);
  return h(
    "div.exhibit",
    renderCard(
      exhibit.title || `An untitled ${targetKind}`,
      { aside: exhibit.status && exhibit.status !== "completed" && renderBadge(exhibit.status) },
      earlierMessages.length > 0 && [
        renderConversation(earlierMessages.map(renderMessage)),
        h("p.separator", "The turn to rate"),
      ],
      renderConversation(
        ratedMessages.map(renderMessage),
        exhibit.tool_calls.map((call) =>
          renderCollapsedEntry(`The agent called ${call.tool}`, call),
        ),
        exhibit.questions.map((question) =>
          renderCollapsedEntry(`The agent asked (${question.kind})`, question),
        ),
        exhibit.proposals.map((proposal) =>
          renderCollapsedEntry("The agent proposed a change", proposal),
        ),
      ),
    ),
    exhibit.artifacts.map(renderArtifact),
  );
}
