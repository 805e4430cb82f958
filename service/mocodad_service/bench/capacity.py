"""Searches for the maximum camera count that a server sustains within the p99 latency limit."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from mocodad.errors import MocodadError
from mocodad_service.bench.launch import launch_server
from mocodad_service.bench.load import TrialResult, encode_scene, run_parallel_trial
from mocodad_service.client.connection import UnreachableError
from mocodad_service.client.http import fetch_json, fetch_model
from mocodad_service.machine import count_cores
from mocodad_service.protocol.limits import MAX_CAMERAS
from mocodad_service.settings import Settings

_MAX_P99_SECONDS = 0.1
_CORES_PER_LOAD_PROCESS = 4
_MAX_RECOVERY_SECONDS = 120


def search_max_count(
    is_sustainable: Callable[[int], bool], limit: int = MAX_CAMERAS, initial_count: int = 1
) -> int:
    """Return the largest count that `is_sustainable`, to within 10%: double, then bisect."""
    max_passed, min_failed = 0, limit + 1
    while min_failed - max_passed > max(1, max_passed // 10):
        if min_failed > limit:  # No count has failed yet.
            count = min(max(initial_count, 2 * max_passed), limit)
        else:
            count = (max_passed + min_failed) // 2
        if is_sustainable(count):
            max_passed = count
        else:
            min_failed = count
    return max_passed


def is_trial_sustained(trial: TrialResult) -> bool:
    is_complete = trial.answered_fraction == 1 and not trial.warning_count
    return is_complete and trial.compute_latency_percentile(99) <= _MAX_P99_SECONDS


def wait_for_recovery(url: str) -> None:
    """Let the server finish its backlog, and replace a model process that overload has stalled."""
    for _ in range(_MAX_RECOVERY_SECONDS):
        time.sleep(1)
        with suppress(UnreachableError):
            if fetch_json(url, "/readyz", None)[0]["store"] == "ok":
                return
    raise MocodadError(f"the server has not recovered {_MAX_RECOVERY_SECONDS} s after a trial")


def find_capacity(
    settings: Settings,
    *,
    people: int,
    fps: int,
    seconds: int,
    fixed_camera_count: int | None,
    print_line: Callable[[str], None],
) -> None:
    """Start a server with the model of `settings`, and print each trial and then the capacity.

    With `fixed_camera_count`, run that single trial and skip the search.
    """
    scene = encode_scene(people, fps)
    variables = {
        "MOCODAD_CHECKPOINT": str(settings.find_checkpoint() or ""),
        "MOCODAD_REDIS_URL": settings.redis_url.get_secret_value() if settings.redis_url else "",
    }
    options = ["--device", settings.device, "--sampler", settings.sampler]
    options += ["--precision", settings.precision, "--workers", str(settings.worker_count)]
    process_count = max(count_cores() // _CORES_PER_LOAD_PROCESS, 1)
    with (
        TemporaryDirectory(prefix="mocodad-bench-") as data_directory,
        launch_server(Path(data_directory), options, variables) as server,
    ):
        model = fetch_model(server.url, token=None)
        print_line(
            f"The {model['sampler']} sampler on {model['device']}, {people} people at {fps} fps"
        )
        print_line(f"{'cameras':>8}{'answered':>10}{'p50 ms':>10}{'p99 ms':>10}")

        def is_sustainable(camera_count: int) -> bool:
            trial = run_parallel_trial(server.url, scene, camera_count, fps, seconds, process_count)
            p50, p99 = trial.compute_latency_percentile(50), trial.compute_latency_percentile(99)
            has_passed = is_trial_sustained(trial)
            verdict = "holds" if has_passed else "too many"
            if trial.warning_count:
                verdict += f" ({trial.warning_count:,} replies had warnings)"
            latency_columns = f"{p50 * 1e3:>10.1f}{p99 * 1e3:>10.1f}"
            print_line(
                f"{camera_count:>8}{trial.answered_fraction:>10.1%}{latency_columns}  {verdict}"
            )
            if not has_passed:
                wait_for_recovery(server.url)
            return has_passed

        if fixed_camera_count:
            is_sustainable(fixed_camera_count)
        else:
            capacity = search_max_count(is_sustainable)
            print_line(
                f"This machine holds {capacity} such cameras with a p99 under "
                f"{_MAX_P99_SECONDS * 1e3:g} ms, while it also generates the load."
            )
