"""Builds a `.task` file of MediaPipe's weights, on a machine that reaches only a package index.

python -m scripts.mediapipe_weights pose.task

Version 0.10.21 is the last whose wheel contains the weights. A `.task` file is a zip of the two
networks, each of which must declare its input normalisation in its metadata.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

import flatbuffers
import typer
from mediapipe.tasks.metadata import metadata_schema_py_generated as metadata
from mediapipe.tasks.metadata import schema_py_generated as tflite

# Each network's name in a `.task` file, its path in the package, and its input's mean and scale.
_NETWORKS = {
    "pose_detector.tflite": ("pose_detection/pose_detection.tflite", 127.5, 127.5),
    "pose_landmarks_detector.tflite": ("pose_landmark/pose_landmark_full.tflite", 0, 255),
}


def write_weights(target: Path) -> Path:
    with TemporaryDirectory() as directory:
        command = sys.executable, "-m", "pip", "download", "--quiet", "--dest", directory
        options = "--no-deps", "--only-binary", ":all:", "--python-version", "3.12"
        subprocess.run([*command, *options, "mediapipe==0.10.21"], check=True)
        with ZipFile(next(Path(directory).iterdir())) as package, ZipFile(target, "w") as task:
            for name, (path, mean, scale) in _NETWORKS.items():
                network = package.read(f"mediapipe/modules/{path}")
                task.writestr(name, _add_input_normalisation(network, mean, scale))
    return target


def _add_input_normalisation(network: bytes, mean: float, scale: float) -> bytes:
    options = _create_table(metadata.NormalizationOptionsT, mean=[mean], std=[scale])
    options_type = metadata.ProcessUnitOptions.NormalizationOptions
    unit = _create_table(metadata.ProcessUnitT, optionsType=options_type, options=options)
    image = _create_table(metadata.TensorMetadataT, processUnits=[unit])
    graph = _create_table(metadata.SubGraphMetadataT, inputTensorMetadata=[image])
    metadata_bytes = _serialize_table(
        _create_table(metadata.ModelMetadataT, subgraphMetadata=[graph]), b"M001"
    )
    model = tflite.ModelT.InitFromPackedBuf(network)
    model.metadata = [
        _create_table(tflite.MetadataT, name="TFLITE_METADATA", buffer=len(model.buffers))
    ]
    model.buffers.append(_create_table(tflite.BufferT, data=list(metadata_bytes)))
    return _serialize_table(model, b"TFL3")


def _create_table(table_type: Any, **fields: object) -> Any:
    table = table_type()
    vars(table).update(fields)
    return table


def _serialize_table(table: Any, identifier: bytes) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(table.Pack(builder), identifier)
    return bytes(builder.Output())


if __name__ == "__main__":
    typer.run(write_weights)
