"""Finds the incidents in recorded frames, with the same step as for a camera's stream."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched, chain
from typing import TYPE_CHECKING, NamedTuple

from mocodad.incidents.incident import TrackedIncident
from mocodad.incidents.replay import ReplayPose
from mocodad.incidents.session import FrameResult, ModelSpec, Session, SessionStep, replay_frames
from mocodad.incidents.table import TrackTable
from mocodad.measures.frame_score import compute_frame_scores
from mocodad.poses.association import Associator
from mocodad.poses.clip import Frame
from mocodad.poses.skeleton import ImageSize
from mocodad.poses.windows import Windows

if TYPE_CHECKING:
    from mocodad.scoring.detector import Detector

_FRAMES_PER_STEP = 256


class EndedIncident(NamedTuple):
    incident: TrackedIncident
    replay: list[ReplayPose]


def make_model_spec(detector: Detector) -> ModelSpec:
    return ModelSpec(detector.id, detector.fps, detector.threshold)


def iter_replay_inputs(
    windows: Windows, scores: Sequence[float]
) -> Iterator[tuple[Frame | None, Mapping[str, float]]]:
    """Yield each frame of the clip with its live scores by track, and then a flush (None)."""
    live_scores = compute_frame_scores(windows, scores, is_live=True)
    yield from zip(windows.clip, (score.actors for score in live_scores), strict=True)
    yield None, {}


def _iter_ended_incidents(results: Iterable[FrameResult]) -> Iterator[EndedIncident]:
    segments_by_person: dict[int, dict[str, list[ReplayPose]]] = {}
    for change, incident, segments in chain.from_iterable(result.updates for result in results):
        segments_by_person.setdefault(incident.person, {}).update(segments)
        if change == "ended":
            poses = chain.from_iterable(segments_by_person.pop(incident.person).values())
            yield EndedIncident(incident, sorted(poses, key=lambda pose: pose.time))


def find_scored_incidents(
    model: ModelSpec, windows: Windows, scores: Sequence[float]
) -> list[TrackedIncident]:
    """Return the incidents of a clip whose windows are scored, in order of their start."""
    session = Session(TrackTable(), model)
    inputs = ((session, *frame_input) for frame_input in iter_replay_inputs(windows, scores))
    results = chain.from_iterable(
        replay_frames(model, batch) for batch in batched(inputs, _FRAMES_PER_STEP, strict=False)
    )
    incidents = (incident for incident, _ in _iter_ended_incidents(results))
    return sorted(incidents, key=lambda incident: incident.start.time)


def detect_incidents(
    detector: Detector,
    frames: Iterable[Frame],
    *,
    size: ImageSize | None = None,
    camera: str | None = None,
    associate: bool = False,
) -> Iterator[EndedIncident]:
    """Score one camera's `frames`, and yield each incident as it ends. Memory stays bounded.

    `camera` selects a scene model. With `associate`, the frames' track IDs are ignored.
    """
    session = Session(TrackTable(), make_model_spec(detector))
    session.stream.size, session.stream.camera = size, camera
    session.stream.associator = Associator() if associate else None

    def iter_results() -> Iterator[FrameResult]:
        for batch in batched(chain(frames, [None]), _FRAMES_PER_STEP, strict=False):
            step = SessionStep(session.table, session.model)
            results = [step.add_frame(session, frame) for frame in batch]
            step.apply_scores(detector.score_windows(step.build_windows()))
            yield from results

    return _iter_ended_incidents(iter_results())
