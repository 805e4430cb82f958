import csv
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from mocodad.poses.fingerprints import compute_fingerprints
from mocodad.poses.simulator import simulate
from tests.datasets import make_clip, make_frame, run_cli, write_labels, write_stgnf


def test_report_is_self_contained_and_csv_reproduces_auc(tmp_path, scene):
    name = "=<b>$\\x$" if tmp_path.anchor == "/" else "=&amp"
    write_stgnf(tmp_path / "pose/test", scene.clip, name)
    write_labels(tmp_path / "gt/test_frame_mask", scene, name)
    report_path, plots_directory = tmp_path / "report.html", tmp_path / "plots"
    plots_directory.mkdir()
    (plots_directory / "timeline-002.svg").write_text("from an earlier run")
    result = run_cli(
        "evaluate", tmp_path, "--json", "--report", report_path, "--plots", plots_directory
    )

    html = report_path.read_text()
    assert name not in html
    assert {url[:5] for url in re.findall(r'(?:src|href)="([^"]*)', html)} == {"data:", "#term"}
    assert "The starter, with the distilled sampler" in html
    assert f"{tmp_path.name}: 1 clip" in html
    tick_positions = re.findall(
        r'<g id="xtick_\d+">.*?<text[^>]* x="([\d.]+)"',
        (plots_directory / "histograms.svg").read_text(),
        re.DOTALL,
    )
    assert np.diff(np.float32(tick_positions)).min() > 50
    plot_names = {path.stem for path in plots_directory.glob("*.svg")}
    assert plot_names == {path.stem for path in plots_directory.glob("*.csv")}
    assert plot_names >= {"roc", "histograms", "timeline-001"}
    assert html.count("<img") == len(plot_names)

    rows = list(csv.DictReader((plots_directory / "timeline-001.csv").read_text().splitlines()))
    assert rows[0]["clip"] == f"'{name}"
    labels, scores = np.array([(row["abnormal"], row["final"]) for row in rows], float).T
    assert roc_auc_score(labels, scores) == pytest.approx(json.loads(result.stdout)["auc"]["final"])


def test_worst_mistakes_are_false_and_missed_incidents(tmp_path):
    clip = simulate(seed=1, seconds=4, people=1, abnormal=1).clip  # It walks, and then runs.
    (labels_path := tmp_path / "labels.csv").write_text("clip,start,end,kind\nyard,5,30,fall")
    poses_path, report_path = write_stgnf(tmp_path / "poses", clip, "yard"), tmp_path / "a.html"
    options = "--labels", labels_path, "--report", report_path, "--plots", tmp_path / "plots"
    metrics = json.loads(run_cli("evaluate", poses_path, "--json", *options).stdout)
    [incident] = metrics["incidents"]["false_incidents"]
    description = f"yard, frame {incident['frame']}, track {incident['track']}: running"
    assert f"<li>{description}</li>" in report_path.read_text()
    names = {path.stem for path in (tmp_path / "plots").glob("[fm]*.svg")}
    assert names == {"false-alarm-1", "miss-1"}
    assert ">running<" in (tmp_path / "plots/timeline-001.svg").read_text()


def test_intervals_and_masks_give_same_metrics(tmp_path, scene):
    path = write_stgnf(tmp_path / "pose/test", scene.clip)
    write_labels(tmp_path / "gt/test_frame_mask", scene)
    rows = [f"01_0001,{episode.frames[0]},{episode.frames[-1]}" for episode in scene.episodes]
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text("\n".join(["clip,start,end", *rows]))
    from_intervals = json.loads(run_cli("evaluate", path, "--json", "--labels", labels_path).stdout)
    from_mask = json.loads(run_cli("evaluate", path, "--json").stdout)
    assert from_intervals["incidents"]["labelled"] == len(scene.episodes)
    assert from_intervals | {"incidents": None} == from_mask | {"incidents": None}


def test_renamed_and_trimmed_training_clip_is_detected(tmp_path, scene, starter):
    checkpoint_path = tmp_path / "model"
    replace(starter, fingerprints=compute_fingerprints([scene.clip])).save(checkpoint_path)
    trimmed_clip = scene.clip.filter_poses(scene.clip.frame_indices > 60)
    write_stgnf(tmp_path / "pose/test", trimmed_clip, "renamed")
    write_labels(tmp_path / "gt/test_frame_mask", scene, "renamed")
    result = run_cli("evaluate", tmp_path, "--checkpoint", checkpoint_path, "--json")
    assert json.loads(result.stdout)["trained_on"] == ["renamed"]
    assert "training data" in result.stderr
    assert json.loads(run_cli("evaluate", tmp_path, "--json").stdout)["trained_on"] == []


def test_overlong_and_unused_masks_warn(tmp_path, scene):
    for name in ("whole", "halved", "lost"):
        write_labels(tmp_path / "gt/test_frame_mask", scene, name)
    write_stgnf(tmp_path / "pose/test", scene.clip, "whole")
    write_stgnf(
        tmp_path / "pose/test", scene.clip.filter_poses(scene.clip.frame_indices < 100), "halved"
    )
    warnings = run_cli("evaluate", tmp_path).stderr
    assert "halved (100 frames, 200 labels)" in warnings
    assert "no poses for lost" in warnings


def test_timeline_keeps_frame_step_after_last_pose(tmp_path):
    write_stgnf(tmp_path / "pose/test", make_clip(make_frame(n) for n in range(0, 60, 3)), "a")
    (tmp_path / "gt/test_frame_mask").mkdir(parents=True)
    np.save(tmp_path / "gt/test_frame_mask/a.npy", np.arange(66) > 40)
    run_cli("evaluate", tmp_path, "--plots", tmp_path / "plots")
    rows = csv.DictReader((tmp_path / "plots/timeline-001.csv").read_text().splitlines())
    assert [int(row["frame"]) for row in rows] == [*range(0, 66, 3)]
