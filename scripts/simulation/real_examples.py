"""Negative examples from real clips in which nobody falls, fights or runs."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mocodad.incidents.history import SAMPLE_RATE, ClipHistory
from mocodad.incidents.recogniser import ACTION_NAMES, find_nearby_pairs
from mocodad.poses.clip import Clip
from mocodad.poses.geometry import compute_centres_and_heights
from mocodad.poses.skeleton import Indices
from scripts.simulation.examples import (
    ExampleBatch,
)


def extract_negative_examples(clip: Clip) -> Iterator[ExampleBatch]:
    """Yield negative examples of each person and each nearby pair in `clip`, which has no incident.

    The clip is also read in reverse, which turns every entry into the image into an exit.
    """
    order = np.lexsort((-clip.frame_indices, clip.track_indices))
    reversed_clip = replace(
        clip,
        times=-clip.times[::-1],
        frame_indices=len(clip.times) - 1 - clip.frame_indices[order],
        keypoints=clip.keypoints[order],
    )
    yield from _iter_negative_examples(clip)
    yield from _iter_negative_examples(reversed_clip)


def _iter_negative_examples(clip: Clip) -> Iterator[ExampleBatch]:
    """Yield two batches per history sample: the people of the last second, and the nearby pairs."""
    history, recent_tracks = ClipHistory(clip), deque[Indices](maxlen=SAMPLE_RATE)
    for frame_index in history.sample_frames:
        is_in_frame = clip.frame_indices == frame_index
        tracks = clip.track_indices[is_in_frame]
        recent_tracks.append(tracks)
        people = np.unique(np.concatenate(recent_tracks))
        poses = history.gather_poses(people, np.full_like(people, frame_index))
        yield ExampleBatch(poses[:, None], np.zeros((len(poses), len(ACTION_NAMES)), np.float32))

        pairs = find_nearby_pairs(*compute_centres_and_heights(clip.keypoints[is_in_frame]))
        pair_poses = poses[people.searchsorted(tracks[pairs])]
        yield ExampleBatch(pair_poses, np.zeros((len(pair_poses), 2), np.float32))
