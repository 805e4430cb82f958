"""Counts detected events and false incidents through the websocket, at default settings.

python -m benchmarks.detection DATA MODELS

DATA contains real/, rooms/, HR-ShanghaiTech/, poselift/ and walkway/. MODELS caches the checkpoints
trained on the last two. A missing checkpoint is trained first.
"""

import asyncio
import json
import subprocess
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import typer
from pydantic_core import from_json, to_json

from benchmarks.perturbations import PERTURBATIONS, concatenate_clips, mask_head, resample_clip
from mocodad.cli.parameters import DataSplit
from mocodad.evaluation.incidents import (
    EventOutcome,
    LabelledEvent,
    RaisedIncident,
    count_kinds,
    match_incidents,
)
from mocodad.evaluation.intervals import LabelIntervals
from mocodad.poses.clip import Clip
from mocodad.poses.messages import to_messages
from mocodad.poses.readers import read_clips
from mocodad_service.bench.launch import MOCODAD_COMMAND, launch_server
from mocodad_service.client.connection import UnreachableError, connect_camera
from mocodad_service.protocol.limits import MAX_IN_FLIGHT_MESSAGES

REAL_DATASETS = ("falls-kapao", "falls-movenet", "fights")
ROOM_DATASETS = ("upfall", "gmdcsa24", "cctv-fights", "kth")
REWRITTEN_DATASETS = ("scenes/slow-3x", "scenes/slow-6x", "scenes/reflection")
ON_FLOOR_DATASETS = ("scenes/on-floor", "upfall-on-floor")
ROTATED_DATASETS = ("scenes/roll-90", "scenes/roll-180")
MAX_ON_FLOOR_DELAY_SECONDS = 10
HELD_OUT_CAMERAS = ("04", "05", "06")
# Labels are annotated by hand, so an incident may precede its label by this many frames.
LABEL_TOLERANCE_FRAMES = 8
CLIP_GAP_SECONDS = 3

LabelledClip = tuple[Clip, list[LabelledEvent]]


class DetectionResult(NamedTuple):
    """`duplicate_fall_count` counts the labelled falls that were raised as a fall repeatedly."""

    outcomes: list[EventOutcome]
    false_counts: Counter[str]
    duplicate_fall_count: int

    def format_detections(self, kind: str | None = None) -> str:
        outcomes = [outcome for outcome in self.outcomes if kind in (None, outcome.label.kind)]
        detected_count = sum(outcome.detection_delay is not None for outcome in outcomes)
        classified_count = sum(outcome.classification_delay is not None for outcome in outcomes)
        summary = f"{detected_count} of {len(outcomes)}"
        return f"{summary}, {classified_count} named" if kind else summary

    def format_false_counts(self) -> str:
        kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(self.false_counts.items()))
        summary = f"{self.false_counts.total()} false"
        return f"{summary} ({kinds})" if kinds else summary


async def _collect_incidents(url: str, clip: Clip, should_associate: bool) -> list[RaisedIncident]:
    """Stream `clip` as a new camera, and return each report of an open incident."""
    width, height = clip.size or (None, None)
    query = {
        "fps": clip.fps,
        "width": width,
        "height": height,
        "associate": should_associate or None,
    }
    messages = list(to_messages(clip))
    incidents = []
    incident_ids = set()
    frame_index = 0
    async with await connect_camera(url, uuid.uuid4().hex, query, None) as connection:
        for start in range(0, len(messages), MAX_IN_FLIGHT_MESSAGES):
            batch = messages[start : start + MAX_IN_FLIGHT_MESSAGES]
            for message in batch:
                await connection.send(to_json(message), text=True)
            for _ in batch:
                reply = from_json(await connection.recv())
                for incident in reply.get("incidents", ()):
                    if incident["state"] == "open":
                        track_id, kind = incident["track_id"], incident["kind"]
                        is_new = incident["id"] not in incident_ids
                        incidents.append(RaisedIncident(frame_index, track_id, kind, is_new))
                        incident_ids.add(incident["id"])
                if "frame" in reply:
                    frame_index += 1
    return incidents


def evaluate_clips(
    url: str, labelled_clips: Sequence[LabelledClip], *, should_associate: bool = False
) -> DetectionResult:
    """Stream each clip as a new camera, two at a time, and match its incidents to its events."""

    async def stream_with_retries(clip: Clip, semaphore: asyncio.Semaphore) -> list[RaisedIncident]:
        async with semaphore:
            for _ in range(100):
                with suppress(UnreachableError):  # An overloaded server rejects new cameras.
                    return await _collect_incidents(url, clip, should_associate)
                await asyncio.sleep(0.5)
            return await _collect_incidents(url, clip, should_associate)

    async def stream_clips() -> list[list[RaisedIncident]]:
        semaphore = asyncio.Semaphore(2)
        return await asyncio.gather(
            *(stream_with_retries(clip, semaphore) for clip, _ in labelled_clips)
        )

    outcomes: list[EventOutcome] = []
    false_counts = Counter[str]()
    duplicate_fall_count = 0
    for (clip, events), incidents in zip(labelled_clips, asyncio.run(stream_clips()), strict=True):
        clip_outcomes, false_incidents = match_incidents(clip, incidents, events)
        outcomes += clip_outcomes
        false_counts += count_kinds(false_incidents)
        fall_indices = [incident.frame_index for incident in incidents if incident.kind == "fall"]
        for event in events:
            if sum(event.first_index <= index <= event.last_index for index in fall_indices) > 1:
                duplicate_fall_count += 1
    return DetectionResult(outcomes, false_counts, duplicate_fall_count)


@contextmanager
def run_server(checkpoint: Path | None) -> Iterator[str]:
    """Yield the URL of a server with `checkpoint`, or with the starter model if it is None."""
    options = ["--checkpoint", checkpoint] if checkpoint else []
    with TemporaryDirectory() as directory, launch_server(Path(directory), options) as server:
        yield server.url


def read_labelled_clips(directory: Path) -> list[LabelledClip]:
    """Read poses/ and labels.csv, and start each event `LABEL_TOLERANCE_FRAMES` earlier."""
    clips = read_clips(directory / "poses", axes="xy")
    labels = LabelIntervals.from_file(directory / "labels.csv", [clip.name for clip in clips])
    labelled_clips = []
    for clip in clips:
        events = [
            event._replace(first_index=max(event.first_index - LABEL_TOLERANCE_FRAMES, 0))
            for event in labels.list_events(clip)
        ]
        labelled_clips.append((clip, events))
    return labelled_clips


def _concatenate_labelled_clips(labelled_clips: Sequence[LabelledClip]) -> LabelledClip:
    """Concatenate the clips. Each event is extended to the last frame before the next clip."""
    clip, offsets = concatenate_clips([clip for clip, _ in labelled_clips], CLIP_GAP_SECONDS)
    return clip, [
        event._replace(first_index=start + event.first_index, last_index=stop - 1)
        for (_, events), (start, stop) in zip(labelled_clips, pairwise(offsets), strict=True)
        for event in events
    ]


def _resample_labelled_clip(labelled_clip: LabelledClip, fps: float) -> LabelledClip:
    clip, events = labelled_clip
    scale = fps / clip.fps
    scaled_events = [
        event._replace(
            first_index=int(event.first_index * scale), last_index=int(event.last_index * scale) + 1
        )
        for event in events
    ]
    return resample_clip(clip, fps), scaled_events


def _print_result(name: str, result: DetectionResult) -> None:
    print(
        f"{name:<30}{result.format_detections()}; "
        f"falls {result.format_detections('fall')}, {result.duplicate_fall_count} twice; "
        f"fights {result.format_detections('fight')}; {result.format_false_counts()}",
        flush=True,
    )


def evaluate_real_datasets(url: str, data_directory: Path, should_run_variations: bool) -> None:
    datasets = [read_labelled_clips(data_directory / "real" / name) for name in REAL_DATASETS]
    results = [evaluate_clips(url, dataset) for dataset in datasets]
    for name, result in zip(REAL_DATASETS, results, strict=True):
        _print_result(name, result)
    total = DetectionResult(
        [outcome for result in results for outcome in result.outcomes],
        sum((result.false_counts for result in results), Counter[str]()),
        sum(result.duplicate_fall_count for result in results),
    )
    _print_result("real sets together", total)

    fall_delays = []
    for outcome in total.outcomes:
        if outcome.label.kind == "fall" and outcome.classification_delay is not None:
            # The tolerance is subtracted unless the event starts at the clip's first frame.
            tolerance_frames = LABEL_TOLERANCE_FRAMES if outcome.label.first_index else 0
            fall_delays.append(outcome.classification_delay - tolerance_frames / outcome.clip.fps)
    print(f"{'':<30}falls are named {median(fall_delays):.2f} s after their start, at the median")

    concatenated_clips = [_concatenate_labelled_clips(dataset) for dataset in datasets]
    _print_result("in a row", evaluate_clips(url, concatenated_clips))
    if should_run_variations:
        all_clips = [labelled_clip for dataset in datasets for labelled_clip in dataset]
        masked_clips = [(mask_head(clip), events) for clip, events in all_clips]
        _print_result("without head joints", evaluate_clips(url, masked_clips))
        _print_result("without IDs", evaluate_clips(url, all_clips, should_associate=True))
        for fps in (5, 10, 60):
            resampled_clips = [_resample_labelled_clip(pair, fps) for pair in all_clips]
            _print_result(f"at {fps} fps", evaluate_clips(url, resampled_clips))


def evaluate_room_datasets(url: str, data_directory: Path) -> None:
    def print_result(name: str, result: DetectionResult) -> None:
        [kind] = {outcome.label.kind for outcome in result.outcomes}
        print(
            f"{name:<30}{kind} {result.format_detections(kind)}, "
            f"{result.duplicate_fall_count} twice; {result.format_false_counts()}",
            flush=True,
        )

    rooms_directory = data_directory / "rooms"
    for name in (*ROOM_DATASETS, *REWRITTEN_DATASETS):
        print_result(name, evaluate_clips(url, read_labelled_clips(rooms_directory / name)))
    for name in ON_FLOOR_DATASETS:
        result = evaluate_clips(url, read_labelled_clips(rooms_directory / name))
        print_result(name, result)
        delays = [outcome.classification_delay for outcome in result.outcomes]
        count = sum(delay <= MAX_ON_FLOOR_DELAY_SECONDS for delay in delays if delay is not None)
        print(f"{'':<30}{count} named within {MAX_ON_FLOOR_DELAY_SECONDS} s")
    for name in ROTATED_DATASETS:
        concatenated = _concatenate_labelled_clips(read_labelled_clips(rooms_directory / name))
        print_result(f"{name} in a row", evaluate_clips(url, [concatenated]))


def count_campus_incidents(url: str, data_directory: Path) -> None:
    clips = read_clips(data_directory / "HR-ShanghaiTech", fps=24, split="train")
    minutes = sum(len(clip.frame_numbers) / clip.fps for clip in clips) / 60
    result = evaluate_clips(url, [(clip, []) for clip in clips])
    print(f"{'normal ShanghaiTech':<30}{result.format_false_counts()} in {minutes:.0f} minutes")


def measure_false_incident_rate(url: str, data_directory: Path) -> None:
    clips = read_clips(data_directory / "poselift", fps=15, axes="yx", split="train")
    held_out_clips = [clip for clip in clips if clip.camera in HELD_OUT_CAMERAS]
    person_hours = sum(len(clip.keypoints) / clip.fps for clip in held_out_clips) / 3600
    result = evaluate_clips(url, [(clip, []) for clip in held_out_clips])
    hourly_rate = result.false_counts.total() / person_hours
    print(
        f"{'held-out PoseLift cameras':<30}{result.format_false_counts()} "
        f"in {60 * person_hours:.0f} person-minutes, {hourly_rate:.1f} an hour"
    )


def evaluate_walkway(url: str, data_directory: Path, split: DataSplit) -> None:
    clips = read_clips(data_directory / "walkway", fps=25, split=split)
    split_name = {"test": "testing", "validation": "validating"}[split]
    labels_path = data_directory / "walkway" / split_name / "incidents.csv"
    labels = LabelIntervals.from_file(labels_path, [clip.name for clip in clips])
    perturbations = {"walkway as it is": lambda clip, rng: clip, **PERTURBATIONS}
    for name, perturb_clip in perturbations.items():
        rng = np.random.default_rng(0)
        labelled_clips = [(perturb_clip(clip, rng), labels.list_events(clip)) for clip in clips]
        result = evaluate_clips(url, labelled_clips)
        print(
            f"{name:<30}{result.format_detections()}; "
            f"runners {result.format_detections('running')}; {result.format_false_counts()}",
            flush=True,
        )


def train_if_missing(data_directory: Path, model_directory: Path, name: str, *options: str) -> Path:
    """Return the path of the checkpoint for data set `name`, training it if it does not exist."""
    path = model_directory / f"{name}.safetensors"
    if not path.exists():
        model_directory.mkdir(exist_ok=True)
        subprocess.run(
            [*MOCODAD_COMMAND, "train", data_directory / name, *options, "-o", path], check=True
        )
    return path


def train_and_evaluate(
    data_directory: Path, model_directory: Path, name: str, *options: str
) -> Path:
    """Call `train_if_missing`, print the final AUC on the test split, and return the path."""
    path = train_if_missing(data_directory, model_directory, name, *options)
    arguments = [str(data_directory / name), *options, "--checkpoint", str(path), "--json"]
    result = subprocess.run(
        [*MOCODAD_COMMAND, "evaluate", *arguments], check=True, capture_output=True
    )
    metrics = json.loads(result.stdout)
    print(f"{f'trained on {name}':<30}final AUC {metrics['auc']['final']:.3f}", flush=True)
    return path


def main(data: Path, models: Path, split: DataSplit = "test", variations: bool = True) -> None:
    with run_server(None) as url:
        evaluate_real_datasets(url, data, variations)
        evaluate_room_datasets(url, data)
        measure_false_incident_rate(url, data)
        count_campus_incidents(url, data)
    with run_server(train_and_evaluate(data, models, "walkway")) as url:
        evaluate_walkway(url, data, split)
    train_and_evaluate(data, models, "poselift", "--axes", "yx", "--fps", "15")


if __name__ == "__main__":
    typer.run(main)
