"""An operator's settings for a camera's incidents: sensitivity, kinds and zones."""

import math
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from mocodad.compilation import compile_helper
from mocodad.incidents.incident import KINDS, Kind
from mocodad.poses.skeleton import JOINT_COUNT, Doubles, Floats, Mask
from mocodad.rows import Rows, create_rows

KIND_FLAGS_DTYPE = np.dtype((np.int8, len(KINDS)))
"""A row's field with a flag for each kind. Numba does not support `bool` in such a field."""

_MAX_CORNERS = 64

Corner = Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)]
Polygon = Annotated[list[Corner], Field(min_length=3, max_length=_MAX_CORNERS)]
Kinds = Annotated[list[Kind], Field(max_length=len(KINDS))]

# Excludes control characters, line separators and bidirectional overrides.
_ZONE_NAME_PATTERN = r"^[^\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]{1,64}$"


class Zone(BaseModel, frozen=True, extra="forbid"):
    corners: Polygon = Field(description="In pixels.")
    exempt: Kinds = Field([], description="The kinds that people in it do not raise.")
    name: str | None = Field(
        None, pattern=_ZONE_NAME_PATTERN, description="Alerts use it to say where an incident is."
    )


class ZoneRow:
    """A zone as kernels take it. `exempt` is a mask of kinds."""

    corners: Annotated[Doubles, np.dtype((float, (_MAX_CORNERS, 2)))]
    corner_count: int
    exempt: Annotated[Mask, KIND_FLAGS_DTYPE]


class Rules(BaseModel, frozen=True, extra="forbid"):
    sensitivity: float = Field(
        1.0,
        ge=0.1,
        le=4,
        description="Divides the threshold, and makes the named kinds more or less likely.",
    )
    pinned_threshold: float | None = Field(
        None, ge=1e-6, le=1e6, description="Used in place of the threshold that the camera learns."
    )
    kinds: Kinds = Field(list(KINDS), description="The kinds of incident that it raises.")
    zones: list[Zone] = Field(
        [], max_length=16, description="Places that have a name, or where some kinds are fine."
    )
    ignored_zones: list[Polygon] = Field(
        [],
        max_length=16,
        description="Polygons in pixels. People who stand in one raise no incidents.",
    )

    def compute_threshold(self, learnt_threshold: float) -> float:
        return apply_sensitivity(learnt_threshold, self.pinned_threshold or 0, self.sensitivity)

    def build_zone_rows(self) -> Rows[ZoneRow]:
        zones = [(zone.corners, zone.exempt) for zone in self.zones]
        zones += [(corners, list(KINDS)) for corners in self.ignored_zones]
        rows = create_rows(ZoneRow, len(zones))
        for row, (corners, exempt_kinds) in zip(rows, zones, strict=True):
            row.corner_count, row.corners[: len(corners)] = len(corners), corners
            row.exempt[:] = [kind in exempt_kinds for kind in KINDS]
        return rows

    def find_zone_name(self, pose: Floats) -> str | None:
        """Return the name of the last named zone that contains `pose`."""
        zones = zip(self.zones, self.build_zone_rows(), strict=False)
        names = [zone.name for zone, row in zones if zone.name and is_in_zone(pose, row)]
        return names[-1] if names else None


@compile_helper
def apply_sensitivity(
    learnt_threshold: float, pinned_threshold: float, sensitivity: float
) -> float:
    return (pinned_threshold or learnt_threshold) / sensitivity


@compile_helper
def is_in_zone(pose: Floats, zone: ZoneRow) -> bool:
    """Return whether the pose's lowest detected joint is inside the polygon (even-odd rule)."""
    x, y, is_inside = 0.0, -math.inf, False
    for joint in range(JOINT_COUNT):
        if pose[joint, 2] > 0 and pose[joint, 1] > y:
            x, y = float(pose[joint, 0]), float(pose[joint, 1])
    for index in range(zone.corner_count):
        following = (index + 1) % zone.corner_count
        x0, y0 = float(zone.corners[index, 0]), float(zone.corners[index, 1])
        x1, y1 = float(zone.corners[following, 0]), float(zone.corners[following, 1])
        if (y0 > y) != (y1 > y) and x < x0 + (y - y0) * (x1 - x0) / (y1 - y0):
            is_inside = not is_inside
    return is_inside
