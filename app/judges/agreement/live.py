"""Agreement in production: each version's verdicts, on the targets that people have also rated."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from pydantic import BaseModel

from app.judges.agreement.queries import Label, LiveVerdict, fetch_labels, fetch_thread_verdicts
from app.judges.agreement.reports import (
    LabelledVerdict,
    build_agreement_report,
    parse_feedback_value,
)
from app.judges.agreement.schemas import LiveAgreement, LiveAgreementQuery, VersionAgreement
from app.judges.judge import Judge
from app.judges.queries import load_versions
from app.log.workspaces import get_workspaces
from app.service import Service

type _VerdictsByTarget = dict[Hashable, list[LiveVerdict]]

_TARGET_KEY_FIELDS = ("kind", "thread_id", "message_id", "artifact_id", "version")


async def compute_live_agreement(
    service: Service, tenant: str, ref: str, query: LiveAgreementQuery
) -> LiveAgreement:
    """Compare each version of a judge, or only `name@version`, with people's labels."""
    async with service.db.snapshot() as conn:
        versions = await load_versions(conn, tenant, ref)
        judge_name = versions[0].name
        workspaces = await get_workspaces(conn, tenant, query.workspace)
        workspace_keys = [workspace.key for workspace in workspaces]
        labels_by_type = {
            name: await fetch_labels(conn, workspace_keys, name, query.since, query.until)
            for name in {judge.feedback_type.name for judge in versions}
        }
        labelled_threads = {
            (label.workspace_key, label.thread_id)
            for labels in labels_by_type.values()
            for label in labels
        }
        verdicts = await fetch_thread_verdicts(conn, judge_name, labelled_threads)
    items = await asyncio.to_thread(_build_version_reports, versions, labels_by_type, verdicts)
    return LiveAgreement(judge=judge_name, items=items)


def _build_version_reports(
    versions: list[Judge], labels_by_type: Mapping[str, list[Label]], verdicts: list[LiveVerdict]
) -> list[VersionAgreement]:
    """Return each judge version's agreement with the raters' latest labels."""
    verdicts_by_version = defaultdict[str, _VerdictsByTarget](lambda: defaultdict(list))
    for verdict in verdicts:
        verdicts_by_version[verdict.version][_build_target_key(verdict)].append(verdict)
    latest_labels = {name: _select_latest_labels(labels) for name, labels in labels_by_type.items()}
    reports = []
    for judge in versions:
        feedback_type = judge.feedback_type
        pairs = _match_labels_to_verdicts(
            feedback_type.model,
            latest_labels[feedback_type.name],
            verdicts_by_version[judge.version],
        )
        report = build_agreement_report(feedback_type.model, pairs)
        reports.append(VersionAgreement(**dict(report), version=judge.version))
    return reports


def _select_latest_labels(labels: Iterable[Label]) -> list[Label]:
    """Return each rater's last label of each target."""
    return list({(_build_target_key(label), label.rater): label for label in labels}.values())


def _match_labels_to_verdicts(
    verdict_type: type[BaseModel], labels: list[Label], verdicts: _VerdictsByTarget
) -> list[LabelledVerdict]:
    """Pair each label with the verdict on its target nearest in `seq`, if both are valid."""
    if not verdicts:
        return []
    pairs = []
    for label in labels:
        if target_verdicts := verdicts.get(_build_target_key(label)):
            verdict = _find_nearest_verdict(target_verdicts, label.seq)
            label_value = parse_feedback_value(verdict_type, label.value)
            verdict_value = parse_feedback_value(verdict_type, verdict.value)
            if label_value is not None and verdict_value is not None:
                thread = (label.workspace_key, label.thread_id)
                pairs.append(
                    LabelledVerdict(label_value, verdict_value, verdict.confidence, thread)
                )
    return pairs


def _find_nearest_verdict(verdicts: list[LiveVerdict], seq: int) -> LiveVerdict:
    """Return the verdict closest to `seq`, since a thread is judged again as it grows."""
    return min(verdicts, key=lambda verdict: (abs(verdict.seq - seq), verdict.seq))


def _build_target_key(feedback: Label | LiveVerdict) -> Hashable:
    """Return a key for the target. A message has the same key with or without its `run_id`."""
    target = feedback.target
    run_id = target["run_id"] if target["kind"] == "turn" else None
    return (feedback.workspace_key, run_id, *map(target.get, _TARGET_KEY_FIELDS))
