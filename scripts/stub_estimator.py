"""Writes a test video and a stub ONNX network with a real pose estimator's inputs and outputs.

They replace real weights. Each frame encodes a pose index as the grey levels of its two halves, and
the network looks that index up in a table. Index 0 means no person.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import av
import numpy as np
import onnx
from numpy.typing import NDArray

from mocodad.poses.skeleton import Floats

VIDEO_SIZE = 320, 180
"""Width and height in pixels. Poses are given in the coordinates of a frame 4 times as large."""

_NETWORK_TEMPLATE = """
<ir_version: 8, opset_import: ["" : 13]>
stub_estimator (float[1, 3, 640, 640] image) => ({outputs}) {{
    pixels = Flatten(image)
    halves = Gather <axis = 1> (pixels, pixel_indices)
    scaled = Mul(halves, level_scale)
    levels = Round(scaled)
    pose_index = MatMul(levels, digit_weights)
    index = Cast <to = 7> (pose_index)
    {lookups}
}}
"""


def encode_pose_index(pose_index: int) -> NDArray[np.uint8]:
    halves = np.array(divmod(pose_index, 16), np.uint8) * 17
    return np.tile(halves.repeat(VIDEO_SIZE[0] // 2), (VIDEO_SIZE[1], 1))


def write_video(path: Path, pose_indices: Iterable[int], fps: int = 25) -> Path:
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"g": "10", "bf": "0", "crf": "12"})
        stream.codec_context.width, stream.codec_context.height = VIDEO_SIZE
        for pose_index in pose_indices:
            frame = av.VideoFrame.from_ndarray(encode_pose_index(pose_index), "gray")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_network(
    path: Path, poses: Floats, output_format: Literal["rtmo", "ultralytics"] = "rtmo"
) -> Path:
    """Write a network that maps index n to `poses[n - 1]` (17, 3), for up to 255 poses."""
    table = np.zeros((256, 1, 17, 3))
    table[1 : 1 + len(poses), 0] = poses * [0.5, 0.5, 1]
    score = table[..., 2].any(axis=2, keepdims=True) * 0.9
    if output_format == "rtmo":
        boxes = np.concatenate([table[..., :2].min(axis=2), table[..., :2].max(axis=2), score], 2)
        tables = {"dets": boxes, "keypoints": table}
        max_pixel_value = 255
    else:
        table[..., 1] += 140  # Ultralytics pads the top of the image as well as the bottom.
        box_min, box_max = table[..., :2].min(axis=2), table[..., :2].max(axis=2)
        centre, size = (box_min + box_max) / 2, box_max - box_min
        rows = np.concatenate([centre, size, score, table.reshape(256, 1, 51)], 2)
        tables = {"output0": rows.transpose(0, 2, 1)}
        max_pixel_value = 1

    model = onnx.parser.parse_model(
        _NETWORK_TEMPLATE.format(
            outputs=", ".join(
                f"float{[1, *values.shape[1:]]} {name}" for name, values in tables.items()
            ),
            lookups="\n".join(f"{name} = Gather({name}_table, index)" for name in tables),
        )
    )
    constants: dict[str, NDArray[np.generic]] = {
        "pixel_indices": 250 * 640 + np.array([160, 480]),
        "level_scale": np.array(15 / max_pixel_value, np.float32),
        "digit_weights": np.array([16, 1], np.float32),
        **{f"{name}_table": values.astype(np.float32) for name, values in tables.items()},
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(values, name) for name, values in constants.items()
    )
    properties = {"task": "pose", "kpt_shape": "[17, 3]", "names": "{0: 'person'}", "stride": "32"}
    onnx.helper.set_model_props(model, properties | {"imgsz": "[640, 640]", "batch": "1"})
    onnx.save(model, path)
    return path
