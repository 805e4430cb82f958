"""Decides when a camera's problems have lasted long enough to be reported."""

from collections.abc import Collection
from typing import get_args

from mocodad_service.protocol.cameras import Problem, ReportedProblem

_MIN_SECONDS = 20


class ProblemFilter:
    """A problem begins, or ends, once its new state has been observed for `_MIN_SECONDS`."""

    def __init__(self) -> None:
        self._change_times: dict[Problem, float] = {}

    def update_problems(
        self, current: Collection[Problem], observed: Collection[Problem], frame_time: float
    ) -> list[Problem]:
        problems: list[Problem] = []
        for problem in get_args(ReportedProblem.__value__):
            is_present = problem in current
            if is_present == (problem in observed):
                self._change_times.pop(problem, None)
            elif (
                abs(frame_time - self._change_times.setdefault(problem, frame_time)) >= _MIN_SECONDS
            ):
                is_present = not is_present
            problems += [problem] * is_present
        return problems
