"""The report's plots, each with its data. Clip and track names go in captions, never in SVG."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from mocodad.evaluation.assessment import Assessment
from mocodad.evaluation.report.misclassifications import Misclassification
from mocodad.poses.clip import Clip
from mocodad.poses.skeleton import BONES, JOINT_NAMES, Floats, Mask
from mocodad.spreadsheets import escape_formula

_BLUE = "#2563eb"
_RED = "#dc2626"
_GREEN = "#059669"
_GREY = "#6b7280"
_RC_PARAMS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mocodad",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_MAX_CURVE_POINTS = 1500
_HISTOGRAM_BIN_COUNT = 50


@dataclass(frozen=True, slots=True)
class Plot:
    name: str
    caption: str
    svg: str
    csv: str


@contextmanager
def _render_svg(
    width: float, height: float, **margins: float
) -> Iterator[tuple[Axes, io.StringIO]]:
    """Yield axes of `width` by `height` inches, and a buffer that receives the SVG on exit."""
    with matplotlib.rc_context(_RC_PARAMS):  # type: ignore[arg-type]
        figure, svg = Figure((width, height)), io.StringIO()
        yield figure.subplots(gridspec_kw=margins), svg
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )


def _format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(rows)
    return buffer.getvalue()


def plot_roc_curves(assessment: Assessment) -> Plot:
    is_abnormal, timelines = np.concatenate(assessment.labels), assessment.timelines
    curves = {
        "live": (timelines["live"], _GREEN, "-"),
        "final": (timelines["final"], _BLUE, "-"),
        "smoothed": (timelines["smoothed"], _BLUE, ":"),
        "final baseline": (assessment.baseline_timelines["final"], _GREY, "--"),
    }
    rows = []
    with _render_svg(5, 3.8, left=0.12, right=0.97, bottom=0.12, top=0.97) as (axes, svg):
        for kind, (scores, colour, line_style) in curves.items():
            curve = np.column_stack(roc_curve(is_abnormal, np.concatenate(scores)))
            point_count = min(len(curve), _MAX_CURVE_POINTS)
            curve = curve[np.linspace(0, len(curve) - 1, point_count).astype(int)]
            axes.plot(curve[:, 0], curve[:, 1], line_style, color=colour, label=kind)
            rows += [[kind, *point] for point in curve.round(6).tolist()]
        axes.set(xlabel="share of normal frames flagged", ylabel="share of abnormal frames flagged")
        axes.legend(loc="lower right")
    csv_text = _format_csv(["scores", "false_alarm_rate", "recall", "threshold"], rows)
    return Plot("roc", "ROC curves", svg.getvalue(), csv_text)


def plot_histograms(assessment: Assessment) -> Plot:
    is_abnormal = np.concatenate(assessment.labels)
    scores = np.concatenate(assessment.timelines["final"])
    positive_scores = scores[scores > 0] if scores.any() else np.ones(1)
    edges = np.geomspace(
        0.99 * positive_scores.min(), 1.01 * positive_scores.max(), _HISTOGRAM_BIN_COUNT + 1
    )
    normal_counts, _ = np.histogram(scores[~is_abnormal], edges)
    abnormal_counts, _ = np.histogram(scores[is_abnormal], edges)
    with _render_svg(5, 3.8, left=0.12, right=0.97, bottom=0.12, top=0.97) as (axes, svg):
        axes.stairs(normal_counts, edges, fill=True, alpha=0.5, color=_BLUE, label="normal")
        axes.stairs(abnormal_counts, edges, fill=True, alpha=0.5, color=_RED, label="abnormal")
        if operating_point := assessment.operating_point:
            axes.axvline(operating_point.threshold, color=_GREY, linestyle="--", label="threshold")
        axes.set(xscale="log", xlabel="final score", ylabel="frames")
        # A log axis's default tick labels overlap on a narrow range.
        ticks = np.geomspace(edges[0], edges[-1], 5)
        axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
        axes.minorticks_off()
        axes.legend()
    rows = zip(edges[:-1].round(6), edges[1:].round(6), normal_counts, abnormal_counts, strict=True)
    csv_text = _format_csv(["from", "to", "normal_frames", "abnormal_frames"], rows)
    return Plot("histograms", "The frames that have a score", svg.getvalue(), csv_text)


def plot_timelines(assessment: Assessment) -> list[Plot]:
    """Plot each clip's final scores by frame, on a shared y axis that clips the highest scores."""
    timelines, operating_point = assessment.timelines, assessment.operating_point
    top_percentile = float(np.quantile(np.concatenate(timelines["final"]), 0.99))
    y_max = max(top_percentile, 1.5 * operating_point.threshold if operating_point else 1e-6)
    metrics = assessment.detection_metrics
    false_frames = {(clip, incident.frame_index) for clip, incident in metrics.false_incidents}
    kinds_by_clip: dict[Clip, dict[int, str]] = defaultdict(dict)
    for clip, incident in metrics.incidents:
        kinds_by_clip[clip][incident.frame_index] = incident.kind
    plots = []
    for clip_index, labels in enumerate(assessment.labels):
        clip = assessment.scored_clips[clip_index][0].clip
        kinds_by_frame = kinds_by_clip[clip]
        # `labels` can extend past the clip's last frame.
        trailing_steps = 1 + np.arange(len(labels) - len(clip.frame_numbers))
        trailing_numbers = clip.frame_numbers[-1] + clip.frame_step * trailing_steps
        frame_numbers = np.concatenate([clip.frame_numbers, trailing_numbers])
        # Downsample by taking the maximum of each bin.
        bin_starts = np.arange(0, len(frame_numbers), 1 + len(frame_numbers) // _MAX_CURVE_POINTS)
        x = frame_numbers[bin_starts]
        label_heights = y_max * np.maximum.reduceat(labels, bin_starts)
        peaks = np.maximum.reduceat(timelines["final"][clip_index], bin_starts).clip(max=y_max)
        with _render_svg(10, 1.1, left=0.045, right=0.985, bottom=0.22, top=0.93) as (axes, svg):
            axes.fill_between(x, label_heights, step="mid", color=_RED, alpha=0.15, lw=0)
            axes.plot(x, peaks, color=_BLUE, linewidth=1, clip_on=False)
            if operating_point:
                axes.axhline(operating_point.threshold, color=_GREY, linestyle="--", linewidth=0.8)
            for frame_index, kind in kinds_by_frame.items():
                is_false = (clip, frame_index) in false_frames or not labels[frame_index]
                colour = _RED if is_false else _GREEN
                position = frame_numbers[frame_index], y_max
                axes.plot(*position, "v", color=colour, clip_on=False)
                axes.annotate(kind, position, (5, -8), textcoords="offset points", color=colour)
            axes.set(ylim=(0, y_max), xmargin=0)
        columns = [
            [escape_formula(clip.name)] * len(frame_numbers),
            frame_numbers.tolist(),
            labels.astype(int).tolist(),
            *(scores[clip_index].round(6).tolist() for scores in timelines.values()),
            [kinds_by_frame.get(index, "") for index in range(len(frame_numbers))],
        ]
        rows = zip(*columns, strict=True)
        csv_text = _format_csv(["clip", "frame", "abnormal", *timelines, "incident"], rows)
        plots.append(Plot(f"timeline-{clip_index + 1:03}", clip.name, svg.getvalue(), csv_text))
    return plots


def _draw_pose(axes: Axes, xy: Floats, is_present: Mask, **style: Any) -> None:
    segments = [xy[list(bone)] for bone in BONES if is_present[list(bone)].all()]
    axes.add_collection(LineCollection(segments, capstyle="round", **style))


def plot_skeletons(
    name_prefix: str, assessment: Assessment, misclassifications: list[Misclassification]
) -> list[Plot]:
    """Draw each misclassification's window, and the last pose of the nearest predicted future."""
    plots = []
    for rank, (clip_index, window_index, score, kind) in enumerate(misclassifications, 1):
        windows, _ = assessment.scored_clips[clip_index]
        clip, batch = windows.clip, windows[window_index : window_index + 1]
        explanation = assessment.detector.explain(batch)
        xy, is_present = batch.keypoints[0, ..., :2], batch.keypoints[0, ..., 2] > 0
        predicted_xy, joint_errors = explanation.future[0, -1], explanation.joint_errors[0]
        with _render_svg(2.2, 2.4, left=0, right=1, bottom=0, top=1) as (axes, svg):
            for past_xy, is_past_present in zip(xy[:-1], is_present[:-1], strict=True):
                _draw_pose(axes, past_xy, is_past_present, color=_GREY, linewidth=0.8, alpha=0.25)
            _draw_pose(axes, predicted_xy, is_present[-1], color=_GREEN, linewidth=1.2)
            _draw_pose(axes, xy[-1], is_present[-1], color="black", linewidth=1.6)
            marker_areas = 300 * joint_errors[is_present[-1]] / max(joint_errors.sum(), 1e-9)
            x, y = xy[-1, is_present[-1]].T
            axes.scatter(x, y, s=marker_areas, color=_RED, alpha=0.6, lw=0, zorder=3)
            axes.set_aspect("equal", adjustable="datalim")
            axes.invert_yaxis()
            axes.set_axis_off()
        frame_number = clip.frame_numbers[windows.last_frame_indices[window_index]]
        track_id = clip.track_ids[windows.track_indices[window_index]]
        caption = (
            f"{clip.name}, frame {frame_number}, track {track_id}: {kind or 'score'} {score:.3f}"
        )
        values = np.column_stack([xy[-1], predicted_xy, joint_errors]).astype(float).round(6)
        rows = ([joint, *row] for joint, row in zip(JOINT_NAMES, values.tolist(), strict=True))
        csv_text = _format_csv(["joint", "x", "y", "expected_x", "expected_y", "error"], rows)
        plots.append(Plot(f"{name_prefix}-{rank}", caption, svg.getvalue(), csv_text))
    return plots
