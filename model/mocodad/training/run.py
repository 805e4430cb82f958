"""Per-step seeding, progress reporting and resumable state for a training run."""

import io
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from mocodad.errors import MocodadError
from mocodad.files import write_atomically
from mocodad.training.distributed import SINGLE_PROCESS, ProcessGroup

SAVE_INTERVAL_SECONDS = 20.0


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class TrainingRun:
    """Saves one state file per phase in `state_directory`, or nothing if that is None.

    `on_step` is called with the phase, its completed step count and its total step count.
    `on_message` is called with each message for the user.
    """

    def __init__(
        self,
        state_directory: Path | None = None,
        *,
        should_resume: bool = False,
        on_step: Callable[[str, int, int], None] = lambda phase, completed, total: None,
        on_message: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.on_step, self.log_message = on_step, on_message
        self._directory = state_directory
        self._settings: dict[str, object] = {}
        # Whether the state files belong to this run, and not to an earlier one.
        self._is_state_current = should_resume

    def register_settings(self, settings: dict[str, object]) -> None:
        """Record the `settings` that determine the result. On resume, raise if they differ."""
        self._settings = settings
        state_paths = sorted(self._directory.glob("*.state")) if self._directory else []
        if state_paths and self._is_state_current:
            saved_settings = _read_state(state_paths[-1])["settings"]
            differences = [
                f"{name} is {value} (saved: {saved_settings.get(name)})"
                for name, value in settings.items()
                if value != saved_settings.get(name)
            ]
            if differences:
                raise MocodadError(
                    f"cannot resume the run in {self._directory}: {', '.join(differences)}. "
                    "Repeat its command, or restart without --resume"
                )
        elif state_paths:
            self.log_message(
                f"Restarting from step 0. To resume the run in {self._directory}, add --resume"
            )
        elif self._is_state_current:
            self.log_message("No saved state for --resume: starting from step 0")

    def iter_steps(
        self,
        phase: str,
        total_steps: int,
        seed: int,
        *components: Stateful,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> Iterator[int]:
        """Restore `components` from any saved state, and yield the remaining step indices.

        Each step is seeded separately, so it draws the same random numbers after a resume.
        `phase` names the state file and is part of each seed, so renaming it changes the result.
        """
        path = self._directory / f"{phase}.state" if self._directory and group.is_main else None
        saved_state = None
        if path and self._is_state_current and path.exists():
            saved_state = _read_state(path)
        saved_state = group.broadcast_value(saved_state)
        start_step = 0
        if saved_state:
            start_step = saved_state["steps"]
            for component, state_dict in zip(components, saved_state["parts"], strict=True):
                component.load_state_dict(state_dict)
            self.log_message(f"Resuming {phase} after step {start_step:,} of {total_steps:,}")

        phase_hash = zlib.crc32(phase.encode())
        next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS
        for step in range(start_step, total_steps):
            seed_sequence = np.random.SeedSequence([seed, phase_hash, step, group.rank])
            torch.manual_seed(int(seed_sequence.generate_state(1)[0]))
            yield step
            if path and (step + 1 == total_steps or time.monotonic() >= next_save_time):
                self._save_state(path, step + 1, components)
                next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS
            self.on_step(phase, step + 1, total_steps)

    def start_phase(self, phase: str, total_steps: int) -> Callable[[int], None]:
        """Start a phase that saves no state. Return a function that adds to its completed steps."""
        completed_steps = 0

        def advance_progress(step_count: int) -> None:
            nonlocal completed_steps
            completed_steps += step_count
            self.on_step(phase, completed_steps, total_steps)

        advance_progress(0)
        return advance_progress

    def track_progress[T](self, phase: str, items: Sequence[T]) -> Iterator[T]:
        """Yield `items` as the steps of a phase that saves no state."""
        advance_progress = self.start_phase(phase, len(items))
        for item in items:
            yield item
            advance_progress(1)

    def _save_state(
        self, path: Path, completed_steps: int, components: tuple[Stateful, ...]
    ) -> None:
        if not self._is_state_current:
            self.delete_state()
            self._is_state_current = True
        state_dicts = [component.state_dict() for component in components]
        state = {"settings": self._settings, "steps": completed_steps, "parts": state_dicts}
        buffer = io.BytesIO()
        torch.save(state, buffer)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, buffer.getvalue())

    def delete_state(self) -> None:
        """Delete the state files, any killed process's temporary files, and an empty directory."""
        if self._directory:
            for path in (*self._directory.glob("*.state"), *self._directory.glob(".*.state.*")):
                path.unlink()
            with suppress(OSError):
                self._directory.rmdir()


def _read_state(path: Path) -> dict[str, Any]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception:  # A corrupt archive can raise any exception type.
        raise MocodadError(f"state file {path} is corrupt: restart without --resume") from None
