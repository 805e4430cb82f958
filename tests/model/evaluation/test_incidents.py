import json
from collections import Counter

import pytest

from mocodad.evaluation.incidents import LabelledEvent, RaisedIncident, match_incidents
from mocodad.poses.simulator import simulate
from tests.datasets import make_clip, make_frame, run_cli, write_stgnf


def evaluate_incidents(*args):
    return json.loads(run_cli("evaluate", *args, "--json").stdout)["incidents"]


def test_any_kind_detects_event_and_labelled_kind_classifies_it():
    incidents = [
        RaisedIncident(5, "a", "unusual", is_new=True),
        RaisedIncident(9, "a", "running", is_new=False),
        RaisedIncident(30, "a", "unusual", is_new=True),
        RaisedIncident(40, "a", "fall", is_new=False),
    ]
    events = [LabelledEvent(20, 50, kind="fall"), LabelledEvent(60, 70, kind="fight")]
    clip = make_clip(map(make_frame, range(99)))
    outcomes, false_incidents = match_incidents(clip, incidents, events)
    delays = [(outcome.detection_delay, outcome.classification_delay) for outcome in outcomes]
    assert delays == [pytest.approx((0.4, 0.8)), (None, None)]
    assert false_incidents == [incidents[1]]


def test_metrics_by_kind_and_missed_events_are_reported(tmp_path):
    scene = simulate(seed=3, seconds=16, people=2, abnormal=0.7)
    rows = [
        f"yard,{episode.frames[0]},{episode.frames[-1]},{episode.track_id},{episode.action.title()}"
        for episode in scene.episodes
    ]
    labels_path, report_path = tmp_path / "labels.csv", tmp_path / "report.html"
    labels_path.write_text("\n".join(["clip,start,end,track,Kind", *rows, "yard,1,9,,<theft>"]))
    poses_path = write_stgnf(tmp_path / "poses", scene.clip, "yard")
    metrics = evaluate_incidents(poses_path, "--labels", labels_path, "--report", report_path)
    action_counts = Counter(episode.action for episode in scene.episodes)
    assert {kind: (row["labelled"], row["named"]) for kind, row in metrics["kinds"].items()} == {
        "fall": (action_counts["falls"],) * 2,
        "running": (action_counts["runs"],) * 2,
        "<theft>": (1, 0),
    }
    assert (metrics["false"], metrics["minutes"]) == (0, pytest.approx(16 / 60, abs=0.01))
    assert "<li>yard, frames 1 to 9: &lt;theft&gt;</li>" in report_path.read_text()


def test_unlabelled_clips_report_incident_rate_by_camera(tmp_path):
    for name, abnormal in (("yard-1", 0), ("yard-2", 0), ("gate-1", 1)):
        write_stgnf(tmp_path, simulate(seed=1, seconds=4, people=1, abnormal=abnormal).clip, name)
    rates = evaluate_incidents(tmp_path)["cameras"]
    counts_and_seconds = {
        camera: (rate["raised"], round(rate["hours"] * 3600)) for camera, rate in rates.items()
    }
    assert counts_and_seconds == {"gate": (1, 4), "yard": (0, 8)}


def test_unlabelled_fight_is_counted_by_kind(datasets_directory):
    path = datasets_directory / "real" / "fights" / "poses" / "push-02-07.jsonl"
    rates = evaluate_incidents(path)["cameras"]
    assert [rate["kinds"] for rate in rates.values()] == [{"fight": 1}]


@pytest.mark.parametrize(
    ("case", "min_detected"),
    [
        ("missed-frames/gappy", 7),
        ("repeated-frames/repeated", 7),
        ("still-ghost/ghost", 4),
        ("still-ghost/steady", 4),
        ("lost-in-a-fall/lost-12", 9),
    ],
)
def test_events_are_detected_despite_tracker_faults(datasets_directory, case, min_detected):
    poses_path = datasets_directory / "cases" / case
    metrics = evaluate_incidents(poses_path, "--labels", poses_path.with_name("labels.csv"))
    assert metrics["caught"] >= min_detected
    assert metrics["false"] == 0


@pytest.mark.parametrize(
    "case", ["camera-moves/pan", "edge-clamp/clamped", "left-right/flips", "minus-one/minus"]
)
def test_tracker_faults_raise_no_incidents(datasets_directory, case):
    result = run_cli("evaluate", datasets_directory / "cases" / f"{case}.jsonl")
    assert ": 0 incidents" in result.stdout
    assert ("the camera seems to move" in result.stderr) == case.endswith("pan")
