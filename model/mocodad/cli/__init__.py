"""The library's commands. Each imports its dependencies lazily, so that `--help` is fast."""

from collections.abc import Callable

from mocodad.cli.checkpoints import distil, import_checkpoint, train
from mocodad.cli.conversion import convert
from mocodad.cli.scores import evaluate, score

COMMANDS: list[Callable[..., None]] = [train, evaluate, score, convert, distil, import_checkpoint]
