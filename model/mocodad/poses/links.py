"""Links each pose to the previous one of its track, and finds the windows along those links.

Files, `POST /score` and streams all use these kernels, so they get the same windows.
"""

from typing import NamedTuple

import numpy as np

from mocodad.compilation import compile_helper, compile_kernel
from mocodad.poses.geometry import compute_norm, get_joint, measure_pose
from mocodad.poses.skeleton import JOINT_COUNT, Doubles, Floats, Indices, Mask
from mocodad.poses.timing import MAX_GAP_SECONDS, TIME_TOLERANCE_SECONDS, is_pause
from mocodad.poses.tracking import is_jump
from mocodad.rows import Rows

# If no joint moves faster than this, the camera has repeated an image.
_UNCHANGED_BODY_LENGTHS_PER_SECOND = 0.05
# Times are quantised to this resolution so that their sums are exact. A window's poses are then
# independent of the rest of the clip.
_TICKS_PER_SECOND = 2**24


class Link:
    """A pose's place in a run: a track's poses with no pause or jump between them.

    Attributes:
        length: The body length, in pixels.
        previous: How many rows back the run's previous pose is. It is 0 for the first.
        run_seconds: The time since the run's first pose.
        repeat_seconds: If the camera repeated an image, the time since it first sent that image.
    """

    time: float
    centre: complex
    length: float
    previous: int
    run_seconds: float
    repeat_seconds: float


class WindowIndices(NamedTuple):
    """The poses of each window, as indices into an array of poses.

    Window i covers its run's poses from `starts[i]` to `ends[i]`. Its k-th pose is interpolated
    between `before[i, k]` and `after[i, k]`, with the weight `blend[i, k]` on the latter.
    """

    starts: Indices
    ends: Indices
    before: Indices
    after: Indices
    blend: Floats

    def select_windows(self, selection: slice | Indices | Mask) -> WindowIndices:
        return WindowIndices._make(array[selection] for array in self)


@compile_helper
def _quantise_time(seconds: float) -> float:
    return float(np.rint(seconds * _TICKS_PER_SECOND)) / _TICKS_PER_SECOND


@compile_helper
def _compute_age(earlier: Link, later: Link) -> float:
    return _quantise_time(later.time) - _quantise_time(earlier.time)


@compile_kernel
def link_poses(
    links: Rows[Link], keypoints: Floats, indices: Indices, previous_indices: Indices
) -> None:
    """Fill `links[indices]`, whose times are set. A track's first pose has -1 as its previous."""
    for position in range(len(indices)):
        index, previous_index = indices[position], previous_indices[position]
        link = links[index]
        link.centre, link.length = measure_pose(keypoints[index])
        link.previous, link.run_seconds, link.repeat_seconds = 0, 0, 0
        if previous_index < 0:
            continue
        previous = links[previous_index]
        seconds, age = link.time - previous.time, _compute_age(previous, link)
        body_length = max(previous.length, link.length)
        if is_pause(seconds) or is_jump(link.centre - previous.centre, body_length, seconds):
            continue
        link.previous, link.run_seconds = index - previous_index, previous.run_seconds + age
        max_displacement = _UNCHANGED_BODY_LENGTHS_PER_SECOND * link.length * seconds
        # A camera captures an image at least every `MAX_GAP_SECONDS`. A pose that stays unchanged
        # for longer is a stationary person, and counts as a new image.
        may_repeat = previous.repeat_seconds + age <= MAX_GAP_SECONDS - TIME_TOLERANCE_SECONDS
        if may_repeat and _is_near(keypoints[previous_index], keypoints[index], max_displacement):
            link.repeat_seconds = previous.repeat_seconds + age


@compile_helper
def _is_near(first: Floats, second: Floats, max_displacement: float) -> bool:
    for joint in range(JOINT_COUNT):
        if compute_norm(get_joint(first, joint) - get_joint(second, joint)) > max_displacement:
            return False
    return True


def index_windows(
    links: Rows[Link], ends: Indices, min_indices: Indices, pose_offsets: Doubles
) -> WindowIndices:
    """Index a window that ends at each pose in `ends` whose run is long enough.

    `pose_offsets` are the times of a window's poses since its first. No window uses a pose before
    its entry in `min_indices`.
    """
    shape = len(ends), len(pose_offsets)
    starts = np.empty(len(ends), np.int64)
    before, after = np.empty(shape, np.int64), np.empty(shape, np.int64)
    windows = WindowIndices(starts, ends.copy(), before, after, np.empty(shape, np.float32))
    window_count = _fill_windows(links, min_indices, pose_offsets, *windows)
    return windows.select_windows(np.s_[:window_count])


@compile_kernel
def _fill_windows(
    links: Rows[Link],
    min_indices: Indices,
    pose_offsets: Doubles,
    starts: Indices,
    ends: Indices,
    before: Indices,
    after: Indices,
    blend: Floats,
) -> int:
    """Fill the arrays of `WindowIndices`, skipping `ends` with no window. Return the count."""
    tolerance, duration = TIME_TOLERANCE_SECONDS, _quantise_time(pose_offsets[-1])
    count = 0
    for position in range(len(ends)):
        end, min_index = ends[position], min_indices[position]
        last = links[end]
        if last.run_seconds + tolerance < duration:
            continue
        # A repeated image gets the same window as its first occurrence, as on a slower camera.
        start_age = min(last.repeat_seconds + duration, last.run_seconds)
        index, later_image = end, -1
        for pose in range(len(pose_offsets) - 1, -1, -1):
            pose_age = start_age - _quantise_time(pose_offsets[pose])
            while index >= min_index and (
                links[index].repeat_seconds
                or _compute_age(links[index], last) < pose_age - tolerance
            ):
                if not links[index].repeat_seconds:
                    later_image = index
                index -= links[index].previous
            if index < min_index:
                break
            elapsed = _compute_age(links[index], last) - pose_age
            before[count, pose], after[count, pose], blend[count, pose] = index, index, 0
            if elapsed > tolerance and later_image >= 0:
                after[count, pose] = later_image
                blend[count, pose] = elapsed / _compute_age(links[index], links[later_image])
        if index >= min_index:
            starts[count], ends[count] = _find_start(links, end, min_index, duration), end
            count += 1
    return count


@compile_helper
def _find_start(links: Rows[Link], end: int, min_index: int, duration: float) -> int:
    """Return the run's first pose that is at most `duration` before the pose `end`."""
    start, max_age = end, duration + TIME_TOLERANCE_SECONDS
    while True:
        earlier = start - links[start].previous
        if not min_index <= earlier < start or _compute_age(links[earlier], links[end]) > max_age:
            return start
        start = earlier
