"""The README's figures for the starter's accuracy at default settings, each with a margin."""

import json
import subprocess
import sys

import pytest

from mocodad.evaluation.incidents import compute_detection_metrics
from mocodad.evaluation.intervals import LabelIntervals
from mocodad.evaluation.protocol import PROTOCOLS, compute_auc, score_by_protocol
from mocodad.options import ReaderOptions
from mocodad.poses.readers import read_clips, read_sources
from mocodad.poses.readers.sources import find_sources
from mocodad.poses.windows import find_windows
from mocodad.scoring.detector import Detector
from tests.datasets import run_cli

AUC_MARGIN = 0.002
EVENT_COUNT_MARGIN = 1


def evaluate_incidents(*args):
    return json.loads(run_cli("evaluate", *args, "--json").stdout)["incidents"]


@pytest.fixture(scope="module")
def staged_metrics(datasets_directory):
    """The incident metrics of each data set of staged falls or fights, by name."""
    metrics = {}
    for name in ("falls-kapao", "falls-movenet", "fights"):
        directory = datasets_directory / "real" / name
        metrics[name] = evaluate_incidents(
            directory / "poses", "--labels", directory / "labels.csv"
        )
    return metrics


@pytest.mark.parametrize(
    ("name", "protocol_name", "documented_auc"),
    [
        ("HR-Avenue", "hr-avenue", 0.833),
        pytest.param("HR-ShanghaiTech", "hr-stc", 0.812, marks=pytest.mark.slow),
    ],
)
def test_benchmark_auc(starter, test_data_directory, tmp_path, name, protocol_name, documented_auc):
    unpack_script = test_data_directory / "data" / "unpack.py"
    archive_path = test_data_directory / "data" / f"{name}.npz.xz"
    subprocess.run([sys.executable, unpack_script, archive_path, tmp_path], check=True)
    protocol = PROTOCOLS[protocol_name]
    sources, options = find_sources(tmp_path, "test"), ReaderOptions(size=protocol.size)
    clips = list(read_sources(sources, options, 25, print))
    scored_clips = score_by_protocol(protocol, Detector(starter), sources, clips, options)
    assert compute_auc(scored_clips) >= documented_auc - AUC_MARGIN


@pytest.mark.parametrize(
    ("kind", "dataset_names", "documented_count", "labelled_count"),
    [("fall", ["falls-kapao", "falls-movenet"], 93, 98), ("fight", ["fights"], 27, 30)],
    ids=["falls", "fights"],
)
def test_staged_events_are_classified(
    staged_metrics, kind, dataset_names, documented_count, labelled_count
):
    rows = [staged_metrics[name]["kinds"][kind] for name in dataset_names]
    assert sum(row["labelled"] for row in rows) == labelled_count
    assert sum(row["named"] for row in rows) >= documented_count - EVENT_COUNT_MARGIN


def test_false_incident_count_in_staged_clips(staged_metrics):
    assert sum(metrics["false"] for metrics in staged_metrics.values()) <= 5 + EVENT_COUNT_MARGIN


def test_held_out_poselift_cameras_raise_no_incidents(datasets_directory):
    """Cameras 4 to 6 are the README's 23 minutes of shoppers."""
    paths = sorted((datasets_directory / "poselift" / "pose" / "train").glob("0[4-6]_*"))
    assert {path.name[:2] for path in paths} == {"04", "05", "06"}
    counts = [evaluate_incidents(path, "--axes", "yx", "--fps", 15)["raised"] for path in paths]
    assert counts == [0] * len(paths)


@pytest.mark.parametrize(
    ("name", "documented_count"),
    [
        ("upfall-on-floor", 19),
        ("scenes/slow-6x", 42),
        ("cctv-fights", 16),
        pytest.param("upfall", 109, marks=pytest.mark.slow),
    ],
)
def test_room_events_are_classified(starter, datasets_directory, name, documented_count):
    detector = Detector(starter)
    directory = datasets_directory / "rooms" / name
    clips = read_clips(directory / "poses", axes="xy")
    labels = LabelIntervals.from_file(directory / "labels.csv", [clip.name for clip in clips])
    clip_windows = [find_windows(clip, detector.fps) for clip in clips]
    scored_clips = [(windows, detector.score_windows(windows)) for windows in clip_windows]
    events = [labels.list_events(clip) for clip in clips]
    outcomes = compute_detection_metrics(detector, scored_clips, events).outcomes
    classified_count = sum(outcome.classification_delay is not None for outcome in outcomes)
    assert classified_count >= documented_count - EVENT_COUNT_MARGIN
