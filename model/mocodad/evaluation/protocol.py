"""The authors' evaluation protocol, for reproducing the paper's table. It uses future frames."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter1d, minimum_filter1d
from sklearn.metrics import roc_auc_score
from torch import Tensor

from mocodad.errors import MocodadError
from mocodad.evaluation.labels import read_mask, require_both_classes
from mocodad.network.boxes import BoxedWindows
from mocodad.network.normalisation import AUGMENTATION_MATRICES, NormalisedWindows, Normaliser
from mocodad.options import ProtocolName, ReaderOptions
from mocodad.poses.cleaning import clean_poses
from mocodad.poses.clip import Clip
from mocodad.poses.readers.sources import ClipSource
from mocodad.poses.skeleton import Doubles, ImageSize, Indices, Mask
from mocodad.poses.windows import WINDOW_LENGTH, Batch
from mocodad.scoring.detector import Detector

type ActorScores = tuple[Indices, Sequence[float]]
"""One actor's zero-based frame indices (windows, frames), and each window's score."""
type LabelledScores = tuple[Mask, Doubles]


@dataclass(frozen=True, slots=True)
class EvaluationProtocol:
    """One data set's post-processing settings. `shift`, `sigma` and `margin` are in frames.

    Scores are delayed by `shift` and smoothed by a Gaussian of standard deviation `sigma`. An
    actor's scores are zeroed within `margin` of its absence. `excluded_ranges` maps a clip number
    to the half-open frame ranges of its non-human anomalies.
    """

    size: ImageSize
    shift: int
    sigma: int
    margin: int = 0
    excluded_ranges: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    has_human_masks: bool = False

    def compute_frame_scores(self, actors: Sequence[ActorScores], frame_mask: Mask) -> Doubles:
        """Return the scores of the frames in `frame_mask`. Eq. 10 counts absent actors as 0."""
        frame_count = len(frame_mask)
        score_sums, max_scores = np.zeros((2, frame_count))
        min_scores = np.full(frame_count, np.inf if actors else 0)
        for frame_indices, window_scores in actors:
            scores = np.zeros(frame_count)
            np.fmax.at(scores, frame_indices, np.array(window_scores)[:, None])
            if self.margin:
                scores *= minimum_filter1d(scores, 2 * self.margin, mode="nearest", origin=-1) > 0
            score_sums = score_sums + scores
            max_scores = np.maximum(max_scores, scores)
            min_scores = np.minimum(min_scores, scores)
        mean_scores = score_sums / max(len(actors), 1)
        frame_scores = (mean_scores + np.log((1 + max_scores) / (1 + min_scores)))[frame_mask]
        shifted_scores = np.pad(frame_scores, (self.shift, 0))[: len(frame_scores)]
        smoothed_scores: Doubles = gaussian_filter1d(shifted_scores, self.sigma)
        return smoothed_scores

    def build_frame_mask(self, source: ClipSource, frame_count: int) -> Mask:
        """Return a mask (frame_count,) that is True at the frames that the protocol evaluates."""
        human_mask_path = _find_human_mask(source) if self.has_human_masks else None
        if human_mask_path:
            frame_mask = read_mask(human_mask_path)
            if len(frame_mask) != frame_count:
                raise MocodadError(
                    f"clip {source.name} has {frame_count} labels, "
                    f"but {human_mask_path} has {len(frame_mask)}"
                )
            return frame_mask
        name_numbers = _parse_integers(source.name)
        clip_number = name_numbers[-1] if name_numbers else 0
        frame_mask = np.ones(frame_count, dtype=bool)
        for start, stop in self.excluded_ranges.get(clip_number, []):
            frame_mask[start:stop] = False
        return frame_mask


PROTOCOLS: dict[ProtocolName, EvaluationProtocol] = {
    "hr-stc": EvaluationProtocol((856, 480), shift=9, sigma=15),
    "hr-avenue": EvaluationProtocol(
        (640, 360),
        shift=6,
        sigma=30,
        margin=12,
        excluded_ranges={
            1: [(75, 121), (390, 437), (864, 911), (931, 1001)],
            2: [(272, 320), (723, 764)],
            3: [(293, 341)],
            6: [(561, 625), (814, 1007)],
            16: [(728, 740)],
        },
    ),
    "ubnormal": EvaluationProtocol((1080, 720), shift=18, sigma=30),
    "hr-ubnormal": EvaluationProtocol((1080, 720), shift=18, sigma=30, has_human_masks=True),
}


def _parse_integers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", name)))


def _find_human_mask(source: ClipSource) -> Path | None:
    """Return the path of the clip's HR-UBnormal mask. A clip with no excluded frames has none."""
    split_directory = source.path.absolute().parent.parent
    mask_directory = (
        split_directory.parent / "hr_bool_masks" / split_directory.name / "test_frame_mask"
    )
    if not mask_directory.is_dir():
        raise MocodadError(
            f"hr-ubnormal needs the authors' masks of human frames, in {mask_directory}"
        )
    for path in mask_directory.glob("[!.]*.npy"):
        if _parse_integers(path.stem) == _parse_integers(source.name):
            return path
    return None


@dataclass(frozen=True, eq=False, kw_only=True)
class _AugmentingNormaliser(Normaliser):
    """Multiplies each normalised window by `matrix`, one of `AUGMENTATION_MATRICES`."""

    matrix: Tensor

    def standardise_windows(self, boxed: BoxedWindows) -> NormalisedWindows:
        windows, weights = super().standardise_windows(boxed)
        return NormalisedWindows(windows @ self.matrix, weights)


def _create_augmented_detectors(detector: Detector) -> list[Detector]:
    """Return `detector`, then a copy for each other augmentation that it was trained with."""
    checkpoint = detector.checkpoint
    detectors = [detector]
    if checkpoint.recipe.augment:
        for matrix in AUGMENTATION_MATRICES[1:]:
            normaliser = _AugmentingNormaliser(**vars(checkpoint.normaliser), matrix=matrix)
            detectors.append(
                Detector(
                    replace(checkpoint, normaliser=normaliser),
                    device=str(detector.device),
                    sampler=detector.sampler,
                    precision=detector.precision,
                )
            )
    return detectors


def _read_authors_windows(
    source: ClipSource, reader_options: ReaderOptions
) -> tuple[list[Indices], Batch]:
    """Return each actor's frame indices (windows, 6), and all actors' windows in the same order.

    As in the authors' code, a window is any six consecutive rows of a track, even across a gap, and
    even if a pose has too few joints to be usable.
    """
    detections = source.read_detections(reader_options)
    # The paper's normalisation keeps a joint's other coordinate when one is missing.
    confidence = clean_poses(detections.poses, reader_options.size)[0][..., 2]
    poses = np.dstack([np.nan_to_num(detections.poses[..., :2]), confidence])
    track_ids = np.array(detections.ids)
    rows_by_actor = []
    for track_id in dict.fromkeys(detections.ids):
        rows = np.flatnonzero(track_ids == track_id)
        if len(rows) >= WINDOW_LENGTH:
            rows = rows[detections.frames[rows].argsort(kind="stable")]
            rows_by_actor.append(sliding_window_view(rows, WINDOW_LENGTH))
    first_frame = detections.frames.min(initial=detections.first_frame)
    all_rows = np.concatenate([np.empty((0, WINDOW_LENGTH), np.int64), *rows_by_actor])
    batch = Batch.from_camera(poses[all_rows], reader_options.size)
    return [detections.frames[rows] - first_frame for rows in rows_by_actor], batch


def _score_authors_windows(
    detector: Detector, source: ClipSource, reader_options: ReaderOptions
) -> list[ActorScores]:
    frames_by_actor, batch = _read_authors_windows(source, reader_options)
    scores = iter(detector.score_windows(batch))
    return [(frames, list(islice(scores, len(frames)))) for frames in frames_by_actor]


def _score_actors(detector: Detector, clip: Clip) -> list[ActorScores]:
    """Return each actor's final scores from `Detector.score_clip`, as windows of one frame."""
    first_frame = int(clip.frame_numbers.min())
    scores_by_actor: dict[str, dict[int, float]] = defaultdict(dict)
    for frame in detector.score_clip(clip):
        for actor, score in frame.actors.items():
            scores_by_actor[actor][frame.frame - first_frame] = score
    return [
        (np.array([*scores])[:, None], [*scores.values()]) for scores in scores_by_actor.values()
    ]


def score_by_protocol(
    protocol: EvaluationProtocol,
    detector: Detector,
    sources: Sequence[ClipSource],
    clips: Sequence[Clip],
    reader_options: ReaderOptions,
    on_step: Callable[[str, int, int], None] = lambda phase, completed, total: None,
) -> list[LabelledScores]:
    """Return each clip's labels and frame scores under `protocol`.

    `clips` must have been read from `sources` with `reader_options`.
    """
    for source in sources:
        if source.reader_kind not in ("trajectories", "document"):
            raise MocodadError(f"{source.path}: --protocol needs the paper's layout, or STG-NF's")
    full_labels = [read_mask(source.find_labels()) for source in sources]
    frame_masks = [
        protocol.build_frame_mask(source, len(clip_labels))
        for source, clip_labels in zip(sources, full_labels, strict=True)
    ]
    labels = [
        clip_labels[frame_mask]
        for clip_labels, frame_mask in zip(full_labels, frame_masks, strict=True)
    ]
    require_both_classes(labels)
    recipe = detector.checkpoint.recipe
    is_paper_model = (recipe.normalisation, recipe.score) == ("frame", "paper")
    augmented_detectors = _create_augmented_detectors(detector)
    scores = []
    for source, clip, frame_mask in zip(sources, clips, frame_masks, strict=True):
        augmented_scores = []
        for augmented_detector in augmented_detectors:
            if is_paper_model:
                actors = _score_authors_windows(augmented_detector, source, reader_options)
            else:
                actors = _score_actors(augmented_detector, clip)
            augmented_scores.append(protocol.compute_frame_scores(actors, frame_mask))
        scores.append(np.mean(augmented_scores, axis=0))
        on_step("scoring under the protocol", len(scores), len(sources))
    return list(zip(labels, scores, strict=True))


def compute_auc(clips: Sequence[LabelledScores]) -> float:
    """Return the ROC-AUC over the concatenated frames of `clips`."""
    labels, scores = zip(*clips, strict=True)
    return float(roc_auc_score(np.concatenate(labels), np.concatenate(scores)))
