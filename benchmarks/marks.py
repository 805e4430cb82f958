"""Measures the effect of marking incidents as normal on false and true detections, on real poses.

python -m benchmarks.marks DATA

DATA contains real/ and walkway/. Each room is one camera, which receives its clips in sequence.
After each clip, its false incidents are marked as normal.
"""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import typer

from benchmarks.detection import REAL_DATASETS, LabelledClip, read_labelled_clips
from mocodad.evaluation.incidents import LabelledEvent, RaisedIncident, match_incidents
from mocodad.incidents.marks import MAX_MARKS, Mark
from mocodad.incidents.offline import make_model_spec
from mocodad.incidents.replay import ReplayPose
from mocodad.incidents.rules import Rules
from mocodad.incidents.session import ModelSpec, Session, replay_frames
from mocodad.incidents.table import TrackTable
from mocodad.measures.frame_score import compute_frame_scores
from mocodad.poses.clip import Clip
from mocodad.poses.readers import read_clips
from mocodad.poses.windows import find_windows
from mocodad.scoring.detector import Detector


class ScoredClip(NamedTuple):
    """A clip, its labelled events, and each frame's live scores by track."""

    clip: Clip
    events: list[LabelledEvent]
    scores: list[dict[str, float]]


def replay_clip(
    model: ModelSpec, scored_clip: ScoredClip, rules: Rules, marks: list[Mark]
) -> tuple[list[RaisedIncident], list[Mark]]:
    """Return the clip's incidents, and new marks for those that overlap no labelled event."""
    clip, events, frame_scores = scored_clip
    session = Session(TrackTable(), model)
    session.set_rules(rules)
    session.marks = marks
    frames_and_scores = [*zip(clip, frame_scores, strict=True), (None, {})]
    inputs = [(session, frame, scores) for frame, scores in frames_and_scores]
    incidents = []
    new_marks = []
    replays_by_person: dict[int, dict[float, ReplayPose]] = {}
    for frame_index, outcome in enumerate(replay_frames(model, inputs)):
        for change, incident, chunks in outcome.updates:
            replay = replays_by_person.setdefault(incident.person, {})
            replay |= {pose.time: pose for chunk in chunks.values() for pose in chunk}
            if change in ("started", "updated"):
                is_new = change == "started"
                incidents.append(RaisedIncident(frame_index, incident.track, incident.kind, is_new))
            elif change == "ended":
                poses = [pose for _, pose in sorted(replays_by_person.pop(incident.person).items())]
                first, last = clip.times.searchsorted([incident.start.time, incident.end.time])
                is_labelled = any(
                    event.first_index <= last and first <= event.last_index
                    for event in events
                    if event.matches_track(incident.track)
                )
                if not is_labelled:
                    new_marks += Mark.from_replay(
                        incident.kind, poses, incident.start.number, incident.end.number
                    )
    return incidents, new_marks


def evaluate_cameras(
    model: ModelSpec, cameras: Sequence[Sequence[ScoredClip]], rules: Rules, *, should_mark: bool
) -> str:
    counts = Counter[str]()
    for scored_clips in cameras:
        marks: list[Mark] = []
        for scored_clip in scored_clips:
            incidents, new_marks = replay_clip(model, scored_clip, rules, marks)
            if should_mark:
                marks = [*marks, *new_marks][-MAX_MARKS:]
            outcomes, false_incidents = match_incidents(
                scored_clip.clip, incidents, scored_clip.events
            )
            counts.update(
                false=len(false_incidents),
                events=len(outcomes),
                detected=sum(outcome.detection_delay is not None for outcome in outcomes),
                classified=sum(outcome.classification_delay is not None for outcome in outcomes),
            )
    return "{false} unwanted; {detected} of {events} caught, {classified} named".format_map(counts)


def score_clips(detector: Detector, labelled_clips: Iterable[LabelledClip]) -> list[ScoredClip]:
    """Score the clips, and return them shuffled with a fixed seed."""
    scored_clips = []
    for clip, events in labelled_clips:
        windows = find_windows(clip, detector.fps)
        frame_scores = compute_frame_scores(windows, detector.score_windows(windows), is_live=True)
        scored_clips.append(ScoredClip(clip, events, [score.actors for score in frame_scores]))
    order = np.random.default_rng(0).permutation(len(scored_clips))
    return [scored_clips[index] for index in order]


def read_walkway(directory: Path) -> Iterator[LabelledClip]:
    """Yield the validation split, with only the ball games labelled as events."""
    with (directory / "validating/incidents.csv").open() as file:
        game_rows = [row for row in csv.DictReader(file) if row["kind"] != "running"]
    for clip in read_clips(directory, split="validation", fps=25):
        events = [
            LabelledEvent(int(row["first_frame"]) - 1, int(row["last_frame"]), row["track"])
            for row in game_rows
            if row["clip"] == clip.name.replace("-", "_")
        ]
        yield clip, events


def build_scenarios(
    detector: Detector, data_directory: Path
) -> dict[str, tuple[list[list[ScoredClip]], float]]:
    """Return each scenario's clips by camera and its sensitivity, keyed by name."""
    *fall_datasets, fights = (
        score_clips(detector, read_labelled_clips(data_directory / "real" / name))
        for name in REAL_DATASETS
    )
    rooms = [
        [scored_clip for scored_clip in dataset if scored_clip.clip.name.startswith(room)]
        for dataset in fall_datasets
        for room in ("coffee", "home")
    ]
    fights_with_normal_pushes = [
        fight._replace(events=[]) if "push" in fight.clip.name else fight for fight in fights
    ]
    walkway = score_clips(detector, read_walkway(data_directory / "walkway"))
    return {
        "the real sets": ([*rooms, fights], 1),
        "falls, at sensitivity 4": (rooms, 4),
        "fights, at sensitivity 4": ([fights], 4),
        "fights, where pushing is play": ([fights_with_normal_pushes], 1),
        "walkway at sensitivity 2, where running is fine": ([walkway], 2),
    }


def main(data: Path) -> None:
    detector = Detector.load()
    model = make_model_spec(detector)
    for name, (cameras, sensitivity) in build_scenarios(detector, data).items():
        print(name)
        for should_mark in (False, True):
            rules = Rules(sensitivity=sensitivity)
            summary = evaluate_cameras(model, cameras, rules, should_mark=should_mark)
            print(f"  {'marked' if should_mark else 'unmarked':<10}{summary}", flush=True)


if __name__ == "__main__":
    typer.run(main)
