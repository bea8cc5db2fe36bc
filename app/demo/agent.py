"""The trip planner's artifact types and its agent, which runs a script instead of a model.

| User's message           | The agent                                                   |
|--------------------------|-------------------------------------------------------------|
| `Plan 3 days in Lisbon`  | creates an itinerary                                        |
| `Plan a trip`            | pauses to ask where, and then creates one                   |
| `Add a boat tour`        | edits the itinerary, or proposes the edit in `suggest` mode |
| `Pack boots and a hat`   | proposes a packing list, because of its `write_policy`      |
| anything else            | only replies                                                |
"""

import re
from collections.abc import Callable
from typing import ClassVar

from artifactr.agent import ArtifactWorkspace, Session, function_model
from artifactr.core import Artifact, MarkdownArtifact, WritePolicy
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    ModelMessage,
    ModelResponse,
    RetryPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.function import AgentInfo


class Itinerary(MarkdownArtifact):
    """A trip, day by day."""


class PackingList(Artifact):
    """What to bring."""

    write_policy: ClassVar[WritePolicy] = "propose"

    items: list[str]

    def render_for_agent(self) -> str:
        """Return the items as a Markdown checklist."""
        return "\n".join(f"- [ ] {item}" for item in self.items)


ARTIFACT_TYPES = (Itinerary, PackingList)
SIGHTS = ("the old town", "the market", "the museums", "the river", "the hills", "the coast")
CLOSING_LINE = "Have a good trip!"

type Planner = Agent[Session[None], str | DeferredToolRequests]
type ResponsePart = TextPart | ToolCallPart
type Script = Callable[[str, list[ToolReturnPart], str | None], ResponsePart]
"""Returns the agent's next response, given the user's latest request, the tool results since that
request, and the id of the itinerary that the thread follows."""


def create_planner() -> Planner:
    """Create the production agent (prompt `v1`). Its responses are deterministic."""
    return _create_scripted_agent(_choose_response)


def create_faulty_planner() -> Planner:
    """Create a faulty agent (prompt `v2`), which replies "Done!" without changing anything."""
    return _create_scripted_agent(lambda request, tool_results, itinerary_id: TextPart("Done!"))


def _choose_response(
    request: str, tool_results: list[ToolReturnPart], itinerary_id: str | None
) -> ResponsePart:
    """Return the production agent's next response, as the module's docstring specifies."""
    verb, _, subject = request.strip().rstrip(".!?").partition(" ")
    if tool_results and tool_results[-1].tool_name != "ask_user":
        is_proposal = str(tool_results[-1].content).startswith("Proposed")
        return TextPart(f"{'Proposed for your review' if is_proposal else 'Done'}: {subject}.")
    match verb.lower():
        case "plan":
            destination = subject.partition(" in ")[2]
            if tool_results:  # The user has answered `ask_user`.
                destination = str(tool_results[-1].content)
            if not destination:
                return ToolCallPart("ask_user", {"question": "Where would you like to go?"})
            days_match = re.search(r"\b([1-9]) days", subject)
            day_count = int(days_match[1]) if days_match else 2
            return _build_create_call("itinerary", text=_render_itinerary(destination, day_count))
        case "add" if itinerary_id:
            new_text = f"Also: {subject}.\n{CLOSING_LINE}"
            arguments = {"artifact_id": itinerary_id, "old": CLOSING_LINE, "new": new_text}
            return ToolCallPart("edit_text", arguments)
        case "pack":
            return _build_create_call("packing_list", items=re.split(r", | and ", subject))
        case _:
            return TextPart("I can plan a trip, add to one, or pack for it. What shall it be?")


def _build_create_call(kind: str, **data: object) -> ToolCallPart:
    """Build a call of the `create_artifact` tool, for an artifact of `kind` with `data`."""
    return ToolCallPart("create_artifact", {"kind": kind, "data": data})


def _render_itinerary(destination: str, day_count: int) -> str:
    day_lines = [f"Day {index + 1}: {SIGHTS[index % len(SIGHTS)]}." for index in range(day_count)]
    return "\n".join([f"# {day_count} days in {destination}", *day_lines, CLOSING_LINE])


def _create_scripted_agent(script: Script) -> Planner:
    """Create a planner whose model calls `script` with the last request and its tool results."""

    def build_response(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        request, tool_results, has_tool_error = "", [], False
        for part in (part for message in messages for part in message.parts):
            if isinstance(part, RetryPromptPart):
                has_tool_error = True
            elif isinstance(part, ToolReturnPart):
                tool_results.append(part)
            # A prompt that starts with a tag is artifactr's notice of another actor's change.
            elif isinstance(part, UserPromptPart) and not str(part.content).startswith("<"):
                request, tool_results, has_tool_error = str(part.content), [], False
        if has_tool_error:  # For example, a user has rewritten the text that `edit_text` replaces.
            return ModelResponse(parts=[TextPart("Sorry, I could not make that change.")])
        itinerary_ids = re.findall(
            r'<artifact id="([^"]+)" kind="itinerary"', info.instructions or ""
        )
        itinerary_id = itinerary_ids[-1] if itinerary_ids else None
        return ModelResponse(parts=[script(request, tool_results, itinerary_id)])

    return Agent(
        function_model(build_response),
        deps_type=Session[None],
        output_type=[str, DeferredToolRequests],
        capabilities=[ArtifactWorkspace(ARTIFACT_TYPES, ask=True)],
    )
