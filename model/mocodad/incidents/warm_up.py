"""Compiles the kernels that streams use, or loads them from the cache."""

import math

import numpy as np

from mocodad.incidents.session import ModelSpec, Session, replay_frames
from mocodad.incidents.table import TrackTable
from mocodad.options import DEFAULT_FPS
from mocodad.poses.association import Associator
from mocodad.poses.cleaning import clean_poses
from mocodad.poses.clip import Frame
from mocodad.poses.geometry import compute_centres_and_heights, compute_step_distances
from mocodad.poses.mapping import detect_h36m_poses
from mocodad.poses.sides import match_sides
from mocodad.poses.skeleton import JOINT_COUNT, STANDING_POSE
from mocodad.poses.tracking import select_duplicate


def load_stream_kernels() -> None:
    """Call each kernel once, so that no camera waits for it."""
    pose = np.column_stack([200 + 100 * STANDING_POSE, np.ones(JOINT_COUNT)])
    poses, _ = clean_poses(pose[None], None)
    model = ModelSpec("", DEFAULT_FPS, 1)
    session = Session(TrackTable(), model)
    session.stream.associator = Associator()
    frames = [Frame(number, number / 2, ("",), poses) for number in range(2)]
    replay_frames(model, [(session, frame, {}) for frame in frames])
    detect_h36m_poses(poses)
    match_sides(poses[None])
    select_duplicate(poses, poses[0], math.inf)
    compute_centres_and_heights(poses)
    compute_step_distances(poses)
