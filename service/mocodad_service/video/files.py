"""Finds the videos in a directory, and the poses in each."""

import mimetypes
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from mocodad.files import open_atomic_writer
from mocodad.poses.cleaning import clean_poses
from mocodad.poses.clip import Frame
from mocodad.poses.messages import Header, to_line
from mocodad.poses.skeleton import Floats
from mocodad.poses.tracking import NO_ID
from mocodad_service.video.errors import SourceError
from mocodad_service.video.estimators import Estimator
from mocodad_service.video.finder import PoseFinder
from mocodad_service.video.frames import VideoFrame
from mocodad_service.video.reader import VideoReader
from mocodad_service.video.sources import open_video

# FFmpeg also opens text, as pictures of a terminal, and lists of other files.
_NON_VIDEO_FORMATS = "tty", "bin", "hls", "concat"
# A recording may begin with a few frames of a placeholder.
_SIZE_LOOKAHEAD_FRAMES = 10


class FoundVideos(NamedTuple):
    """`clip_names` maps each video to its clip's name. `skipped` are the other files."""

    clip_names: dict[Path, str]
    skipped: list[Path]


def is_video(path: Path) -> bool:
    """FFmpeg decides. An unreadable file with a video's suffix counts, so that it is reported."""
    try:
        with open_video(str(path.absolute())) as video:
            return not (video.is_image or video.format_name in _NON_VIDEO_FORMATS)
    except SourceError:
        return (mimetypes.guess_file_type(path)[0] or "").startswith("video/")


def find_videos(path: Path, is_input: Callable[[Path], bool] = is_video) -> FoundVideos:
    """A clip's name begins with its subdirectories, and ends with its suffix if it needs that."""
    if path.is_file():
        return FoundVideos({path: path.stem}, [])
    names, skipped = {}, []
    for file in sorted(path.rglob("*")):
        relative_path = file.relative_to(path)
        if file.is_file() and not any(part.startswith(".") for part in relative_path.parts):
            if is_input(file):
                names[file] = "-".join(relative_path.with_suffix("").parts)
            else:
                skipped.append(file)
    name_counts = Counter(names.values())
    videos_by_name: dict[str, Path] = {}
    for video, name in names.items():
        unique_name = f"{name}-{video.suffix[1:]}" if name_counts[name] > 1 else name
        if (other_video := videos_by_name.setdefault(unique_name, video)) != video:
            raise SourceError(f"{other_video} and {video} are both clip {unique_name}: rename one")
    return FoundVideos({video: name for name, video in videos_by_name.items()}, skipped)


def iter_poses(video: VideoReader, estimator: Estimator) -> Iterator[tuple[VideoFrame, Floats]]:
    """Yield each frame with its poses. All the frames have one size."""
    frames, finder = video.iter_frames(), PoseFinder()
    if not (first_frames := list(islice(frames, _SIZE_LOOKAHEAD_FRAMES))):
        raise SourceError("the video has no decodable frame")
    size = max(frame.size for frame in first_frames)
    for frame in chain(first_frames, frames):
        sized_frame = replace(frame, size=size)
        yield sized_frame, finder.find_poses(sized_frame, estimator)


def to_pose_frame(frame: VideoFrame, keypoints: Floats) -> Frame:
    """Return the usable poses, without track IDs."""
    poses, is_usable = clean_poses(keypoints, frame.size)
    return Frame(frame.number, frame.time, (NO_ID,) * int(is_usable.sum()), poses[is_usable])


def write_poses(
    video: VideoReader,
    output_path: Path,
    estimator: Estimator,
    on_frame: Callable[[int, int], None],
) -> float:
    """Write a video's poses, and return its declared duration minus its last frame's time.

    The file is written atomically. The poses have no track IDs, which are assigned when the file is
    read. `on_frame` receives the number of frames processed and the total.
    """
    with open_atomic_writer(output_path) as file:
        for frame, keypoints in iter_poses(video, estimator):
            if frame.number == 0:
                width, height = frame.size
                file.write(Header(fps=round(video.fps, 3), width=width, height=height).to_line())
            poses = [{"keypoints": pose} for pose in keypoints.astype(float).round(3).tolist()]
            file.write(
                to_line({"frame": frame.number, "time": round(frame.time, 6), "poses": poses})
            )
            on_frame(frame.number + 1, video.frame_count)
    return video.duration_seconds - frame.time
