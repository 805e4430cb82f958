"""Merges the metrics of a server's processes, so that they read like those of one process."""

import operator
from collections.abc import Callable, Iterable

from prometheus_client import Metric
from prometheus_client.samples import Sample

type _Merge = Callable[[float, float], float]

_CUMULATIVE_TYPES = "counter", "histogram"
# Any other gauge takes its maximum.
_MERGE_BY_GAUGE: dict[str, _Merge] = {
    "mocodad_connected_cameras": operator.add,
    "mocodad_store_up": min,
    "mocodad_workers": operator.add,
    "process_open_fds": operator.add,
    "process_resident_memory_bytes": operator.add,
    "process_start_time_seconds": min,
    "process_virtual_memory_bytes": operator.add,
}


def select_cumulative(families: Iterable[Metric]) -> list[Metric]:
    return [family for family in families if family.type in _CUMULATIVE_TYPES]


def merge_metrics(families: Iterable[Metric]) -> list[Metric]:
    """Merge the families that share a name. An info metric keeps its first value."""
    merged: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for family in families:
        if family.name not in merged:
            merged[family.name] = Metric(family.name, family.documentation, family.type), {}
        elif family.type == "info":
            continue
        _, samples = merged[family.name]
        for sample in family.samples:
            key = sample.name, *sample.labels.items()
            if previous := samples.get(key):
                sample = sample._replace(
                    value=_get_merge(family, sample)(previous.value, sample.value)
                )
            samples[key] = sample
    for family, samples in merged.values():
        family.samples = list(samples.values())
    return [family for family, _ in merged.values()]


def _get_merge(family: Metric, sample: Sample) -> _Merge:
    if family.type not in _CUMULATIVE_TYPES:
        return _MERGE_BY_GAUGE.get(family.name, max)
    return min if sample.name.endswith("_created") else operator.add
