"""Compares with the paper's results: AUC by the paper's protocol, and detected events.

python -m benchmarks.paper DATA MODELS

DATA contains HR-Avenue/ and HR-ShanghaiTech/ in the paper's layout, and events/ with a labels file
for each. MODELS caches the checkpoints trained on them. A missing checkpoint is trained first.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import typer

from benchmarks.ablation import create_ablations
from benchmarks.detection import train_if_missing
from mocodad.evaluation.incidents import DetectionMetrics, compute_detection_metrics
from mocodad.evaluation.intervals import LabelIntervals
from mocodad.evaluation.protocol import PROTOCOLS, compute_auc, score_by_protocol
from mocodad.options import DEFAULT_FPS, ProtocolName, ReaderOptions
from mocodad.poses.clip import Clip
from mocodad.poses.readers import read_sources
from mocodad.poses.readers.sources import ClipSource, find_sources
from mocodad.poses.windows import find_windows
from mocodad.scoring.detector import Detector


class Benchmark(NamedTuple):
    name: str
    protocol: ProtocolName
    published_auc: float


BENCHMARKS = Benchmark("HR-Avenue", "hr-avenue", 89.0), Benchmark("HR-ShanghaiTech", "hr-stc", 77.6)


@dataclass(frozen=True)
class LabelledSplit:
    """A benchmark's test split, read as `evaluate --protocol` reads it."""

    protocol: ProtocolName
    sources: list[ClipSource]
    clips: list[Clip]
    events: LabelIntervals

    @classmethod
    def from_directory(cls, data_directory: Path, benchmark: Benchmark) -> Self:
        sources = find_sources(data_directory / benchmark.name, "test")
        options = ReaderOptions(size=PROTOCOLS[benchmark.protocol].size)
        clips = list(read_sources(sources, options, DEFAULT_FPS, print))
        names = [source.name for source in sources]
        events = LabelIntervals.from_file(
            data_directory / "events" / f"{benchmark.name}.csv", names
        )
        return cls(benchmark.protocol, sources, clips, events)

    def measure_aucs(self, detector: Detector) -> list[float]:
        """Return the AUC in percent over all clips, even-indexed clips and odd-indexed clips."""
        protocol = PROTOCOLS[self.protocol]
        options = ReaderOptions(size=protocol.size)
        clips = score_by_protocol(protocol, detector, self.sources, self.clips, options)
        return [100 * compute_auc(subset) for subset in (clips, clips[::2], clips[1::2])]

    def count_events(self, detector: Detector) -> DetectionMetrics:
        clip_windows = (find_windows(clip, detector.fps) for clip in self.clips)
        scored_clips = [(windows, detector.score_windows(windows)) for windows in clip_windows]
        return compute_detection_metrics(
            detector, scored_clips, [self.events.list_events(clip) for clip in self.clips]
        )


def print_row(name: str, aucs: list[float], metrics: DetectionMetrics | None = None) -> None:
    row = f"{name:<34}" + "".join(f"{auc:>7.2f}" for auc in aucs)
    if metrics:
        false_counts = metrics.false_counts
        kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(false_counts.items()))
        row += f"{len(metrics.detection_delays):>8} of {len(metrics.outcomes):<4}"
        row += f"{false_counts.total():>6}"
        row += f" ({kinds})" if kinds else ""
    print(row, flush=True)


def main(data: Path, models: Path) -> None:
    for benchmark in BENCHMARKS:
        trained_detector = Detector.load(train_if_missing(data, models, benchmark.name))
        split = LabelledSplit.from_directory(data, benchmark)
        print(f"\n{benchmark.name:<34}    AUC   even    odd  events caught  false")
        print_row("the paper", [benchmark.published_auc])
        detectors = {"the starter": Detector.load(), "trained on it": trained_detector}
        for name, detector in detectors.items():
            print_row(name, split.measure_aucs(detector), split.count_events(detector))
        for name, detector in create_ablations(trained_detector.checkpoint):
            print_row(f"  {name}", split.measure_aucs(detector))


if __name__ == "__main__":
    typer.run(main)
