import numpy as np
import supervision

from mocodad_service.client.poses import read_poses


def test_supervision_key_points_keep_confidence_visibility_and_ids():
    xy, confidence = np.full((2, 17, 2), 9, np.float32), np.full((2, 17), 0.5, np.float32)
    key_points = supervision.KeyPoints(
        xy, keypoint_confidence=confidence, visible=np.tile(np.arange(17) > 0, (2, 1))
    )
    detections = key_points.as_detections()
    detections.tracker_id = np.array([7, 8])
    for track_ids in (detections, detections.tracker_id):
        poses = read_poses(key_points, track_ids, require_ids=True)
        assert poses.track_ids == [7, 8]
        assert poses.keypoints[1, :2].tolist() == [[9, 9, 0], [9, 9, 0.5]]
    assert read_poses(supervision.KeyPoints(xy), None, require_ids=False).keypoints[0, 0, 2] == 1
    assert read_poses(supervision.KeyPoints.empty(), None, require_ids=True).to_json() == []
