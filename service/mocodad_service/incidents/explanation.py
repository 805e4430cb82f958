"""Explains an incident: the model's predicted poses, and each joint's share of the score."""

import numpy as np

from mocodad.poses.clip import Clip
from mocodad.poses.skeleton import JOINT_NAMES, ImageSize
from mocodad.poses.windows import find_windows
from mocodad_service.inference.client import ModelClient
from mocodad_service.inference.info import EXPLANATION_BATCH_SIZE
from mocodad_service.protocol.incidents import Incident, IncidentDetail, JointShare, ReplayFrame


def _to_clip(replay: list[ReplayFrame], camera: str, size: ImageSize | None) -> Clip:
    frames, times = np.arange(len(replay)), np.array([frame.time for frame in replay])
    keypoints = np.array([frame.keypoints for frame in replay], np.float32)
    tracks = np.zeros_like(frames)
    return Clip("", size, frames, times, ("",), tracks, frames, keypoints, declared_camera=camera)


async def explain_incident(
    incident: Incident, replay: list[ReplayFrame], size: ImageSize | None, client: ModelClient
) -> IncidentDetail:
    """Explain an incident with the current model, in small batches to limit cameras' latency.

    `size` is the image size that the incident's camera declares. This sets `expected` on the
    frames of `replay`.
    """
    joint_totals, scene_total = np.zeros(len(JOINT_NAMES)), 0.0
    if replay:
        windows = find_windows(_to_clip(replay, incident.camera, size), client.model.fps)
        explanations = []
        for start in range(0, len(windows), EXPLANATION_BATCH_SIZE):
            batch = windows[start : start + EXPLANATION_BATCH_SIZE]
            explanations += await client.explain_windows(batch)
        frame_indices = windows.last_frame_indices.tolist()
        for frame_index, explanation in zip(frame_indices, explanations, strict=True):
            frame = replay[frame_index]
            future, joint_errors, scene_error = explanation
            if not np.isfinite(joint_errors).all():
                continue
            frame.expected = future[-1].astype(float).round(2).tolist()
            if incident.start_frame <= frame.frame <= (incident.end_frame or frame.frame):
                joint_totals += joint_errors
                scene_total += scene_error
    motion_total = joint_totals.sum()
    joint_shares = [
        JointShare(joint=JOINT_NAMES[index], share=round(joint_totals[index] / motion_total, 3))
        for index in (-joint_totals).argsort().tolist()
        if joint_totals[index] > 0
    ]
    detail = IncidentDetail(**dict(incident), joints=joint_shares, replay=replay)
    if motion_total > 0:
        detail.scene_share = round(float(scene_total / (scene_total + motion_total)), 3)
        if incident.kind == "unusual":  # The other kinds are not raised by the score.
            detail.cause = "scene" if scene_total > motion_total else "motion"
    return detail
