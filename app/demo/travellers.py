"""The demo's simulated users, whose actions and feedback depend on the agent's actual output."""

import random
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from artifactr import core
from artifactr.agent import Runner
from artifactr.evals import TaskCompletion
from artifactr.workspace import Workspace, Workspaces

from app.demo.agent import Itinerary
from app.demo.application import Usefulness

DESTINATIONS = ("Lisbon", "Kyoto", "Oaxaca", "Tbilisi", "Bergen", "Hanoi", "Naples", "Cape Town")
ACTIVITIES = ("a boat tour", "a cooking class", "a day by train", "a concert", "a quiet morning")
LUGGAGE = ("boots and a raincoat", "a hat, sandals and sun cream", "a camera and two adapters")
QUESTIONS = ("Do I need a visa?", "Is the tap water safe?", "How much should I tip?")
REWRITTEN_DAY_PLANS = (
    "the aquarium, then an early dinner near the hotel",
    "a slow breakfast, the playground and a nap",
    "hire bicycles and take a picnic to the park",
    "lunch with cousins, with nothing planned afterwards",
)

REWRITE_PROBABILITIES = {"city-breaks": 0.25, "families": 0.8, "hiking": 0.3}
"""The probability that a traveller rewrites the itinerary, by workspace id."""

OUTPUT_EVENT_TYPES = (core.ArtifactCreated, core.ArtifactChanged, core.ProposalCreated)


@dataclass
class SimulatedVisit:
    """One simulated traveller's session with the trip planner, in a thread of its own."""

    workspace: Workspace
    runner: Runner[None]
    rng: random.Random
    thread_id: str = ""
    has_unhelpful_turn: bool = False

    @classmethod
    async def create(cls, workspaces: Workspaces, runner: Runner[None], rng: random.Random) -> Self:
        """Create a visit by a random traveller to a random workspace, without writing any event."""
        number = rng.randint(1, 400)
        actor = core.UserActor(id=f"traveller-{number}", name=f"Simulated traveller {number}")
        workspace_id = rng.choice(list(REWRITE_PROBABILITIES))
        return cls(await workspaces.open("default", workspace_id, actor=actor), runner, rng)

    async def perform_actions(self) -> AsyncIterator[timedelta]:
        """Send the traveller's requests, edits and feedback, yielding the delays between them.

        The caller sleeps or advances its clock by each delay before it resumes the iterator.
        """
        rng = self.rng
        destination = rng.choice(DESTINATIONS)
        trip = f"{rng.randint(2, 5)} days in {destination}"
        self.thread_id = (await self.workspace.create_thread(trip)).id
        request_probabilities = [
            (f"Plan {trip}", 1.0),
            (f"Add {rng.choice(ACTIVITIES)}", 0.35),
            (f"Pack {rng.choice(LUGGAGE)}", 0.2),
            (rng.choice(QUESTIONS), 0.08),
        ]
        for request, probability in request_probabilities:
            if rng.random() >= probability:
                continue
            run_id, output_events = await self._run_turn(request)
            is_helpful = bool(output_events)
            if not is_helpful:
                self.has_unhelpful_turn = True
            if rng.random() < (0.14 if is_helpful else 0.7):
                # The traveller drops off, and may answer an email survey hours later.
                if rng.random() < 0.6:
                    yield timedelta(hours=rng.uniform(2, 6))
                    await self._rate_turn(run_id, is_helpful)
                    await self._rate_completion()
                return
            yield timedelta(minutes=rng.uniform(0.5, 6))
            for event in output_events:
                if isinstance(event, core.ProposalCreated):
                    await self._respond_to_proposal(event)
            if rng.random() < 0.45:
                await self._rate_turn(run_id, is_helpful)
        if rng.random() < REWRITE_PROBABILITIES[self.workspace.workspace_id]:
            yield timedelta(minutes=rng.uniform(1, 20))
            await self._rewrite_itineraries()
        await self._rate_completion()

    async def _run_turn(self, request: str) -> tuple[str, list[core.Event]]:
        """Send `request`, and return the turn's run id and its artifact and proposal events."""
        previous_seq = await self.workspace.head_seq()
        run = (await self.runner.send(self.workspace, self.thread_id, request)).run
        assert run is not None, "The thread has no other user, so each message must start a run."
        await run.wait()
        await self.runner.drain()
        envelopes = await self.workspace.read(after_seq=previous_seq)
        events = [envelope.event for envelope in envelopes if envelope.run_id == run.run_id]
        return run.run_id, [event for event in events if isinstance(event, OUTPUT_EVENT_TYPES)]

    async def _respond_to_proposal(self, proposal: core.ProposalCreated) -> None:
        """Accept the agent's `proposal` with probability 0.85, and otherwise reject it."""
        decision = "accept" if self.rng.random() < 0.85 else "reject"
        await self.workspace.commit(
            core.RespondToProposal(proposal_id=proposal.proposal_id, decision=decision)
        )

    async def _rewrite_itineraries(self) -> None:
        """Replace the plans for the first one or two days of each itinerary in the thread."""
        for artifact_id in (await self.workspace.thread(self.thread_id)).focus:
            artifact = await self.workspace.artifact(artifact_id)
            if not isinstance(artifact.data, Itinerary):
                continue
            day_lines = [line for line in artifact.data.text.splitlines() if line.startswith("Day")]
            plans = self.rng.sample(REWRITTEN_DAY_PLANS, self.rng.randint(1, 2))
            new_lines = [
                f"{line.partition(':')[0]}: {plan}."
                for line, plan in zip(day_lines, plans, strict=False)
            ]
            old_text = "\n".join(day_lines[: len(new_lines)])
            edit = artifact.edit_text(old_text, "\n".join(new_lines), thread_id=self.thread_id)
            await self.workspace.commit(edit)

    async def _rate_turn(self, run_id: str, is_helpful: bool) -> None:
        """Give a turn a random `Usefulness` rating, which is usually high if it `is_helpful`."""
        weights = [0, 1, 2, 7, 14] if is_helpful else [12, 6, 2, 0, 0]
        [rating] = self.rng.choices(range(1, 6), weights)
        reason = "It did not do what I asked." if rating == 1 else None
        feedback = Usefulness(rating=rating, reason=reason)
        await self._give_feedback(feedback, core.TurnTarget(run_id=run_id))

    async def _rate_completion(self) -> None:
        """Give the thread random `TaskCompletion` feedback, rarely true after an unhelpful turn."""
        is_completed = self.rng.random() < (0.15 if self.has_unhelpful_turn else 0.9)
        feedback = TaskCompletion(completed=is_completed, quality=4 if is_completed else 2)
        await self._give_feedback(feedback, core.ThreadTarget(thread_id=self.thread_id))

    async def _give_feedback(self, feedback: core.Feedback, target: core.FeedbackTarget) -> None:
        value = feedback.model_dump(mode="json")
        await self.workspace.commit(
            core.GiveFeedback(feedback_type=feedback.feedback_type, target=target, value=value)
        )
