"""Selects the worst false incidents and missed events, and a window to draw for each."""

from typing import NamedTuple

import numpy as np

from mocodad.evaluation.assessment import Assessment
from mocodad.evaluation.incidents import LabelledEvent
from mocodad.incidents.incident import KINDS
from mocodad.poses.clip import Clip

_MAX_EXAMPLES = 6


class Misclassification(NamedTuple):
    clip_index: int
    window_index: int
    score: float
    kind: str | None


def find_false_alarms(assessment: Assessment) -> list[Misclassification]:
    """Return false incidents, each with its highest-scoring window in the second before it."""
    events = []
    for clip, (frame_index, track, kind, _) in assessment.detection_metrics.false_incidents:
        first_index = frame_index - round(1 / clip.frame_interval)
        events.append((clip, LabelledEvent(first_index, frame_index, track, kind)))
    return _select_worst(assessment, events, score_sign=-1)


def find_misses(assessment: Assessment) -> list[Misclassification]:
    """Return the events that raised no incident, each with its highest-scoring window."""
    outcomes = assessment.detection_metrics.missed_outcomes
    events = [(outcome.clip, outcome.label) for outcome in outcomes]
    return _select_worst(assessment, events, score_sign=1)


def _select_worst(
    assessment: Assessment, events: list[tuple[Clip, LabelledEvent]], score_sign: int
) -> list[Misclassification]:
    """Rank by kind, and then by score times `score_sign`. An event with no window is left out."""
    clip_indices = {
        windows.clip: index for index, (windows, _) in enumerate(assessment.scored_clips)
    }
    clip_scores = [np.nan_to_num(scores) for _, scores in assessment.scored_clips]
    examples = []
    for clip, event in events:
        clip_index = clip_indices[clip]
        windows, scores = assessment.scored_clips[clip_index][0], clip_scores[clip_index]
        end_indices = windows.last_frame_indices
        is_candidate = (event.first_index <= end_indices) & (end_indices <= event.last_index)
        is_candidate &= np.array(list(map(event.matches_track, clip.track_ids)), bool)[
            windows.track_indices
        ]
        if is_candidate.any():
            index = int(np.where(is_candidate, scores, -1).argmax())
            examples.append(Misclassification(clip_index, index, scores[index], event.kind))
    ranks: dict[str | None, int] = {kind: rank for rank, kind in enumerate(KINDS)}
    examples.sort(key=lambda item: (ranks.get(item.kind, len(KINDS)), score_sign * item.score))
    return examples[:_MAX_EXAMPLES]
