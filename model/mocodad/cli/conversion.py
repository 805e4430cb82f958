"""The `convert` command, which writes poses of any supported format as JSON Lines."""

import gzip
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from mocodad.cli.parameters import ConvertedOutput, DataSplit, Poses, add_reader_options
from mocodad.cli.terminal import find_clips, print_status, read_with_progress
from mocodad.errors import MocodadError
from mocodad.files import is_special_file, open_atomic_writer
from mocodad.options import DEFAULT_FPS, ReaderOptions

if TYPE_CHECKING:
    from mocodad.poses.clip import Clip


@add_reader_options
def convert(
    poses: Poses,
    output: ConvertedOutput = None,
    split: DataSplit = "test",
    *,
    reader_options: ReaderOptions,
) -> None:
    """Write poses as JSON Lines of stream messages, with COCO's joints and with track IDs."""
    sources = find_clips(poses, split, reader_options)
    if output and not is_special_file(output) and (output.is_dir() or not output.suffix):
        output_paths: list[Path | None] = [output / f"{source.name}.jsonl" for source in sources]
    elif len(sources) > 1:
        raise MocodadError(f"{poses} has {len(sources):,} clips: give -o a directory")
    else:
        output_paths = [output] * len(sources)
    input_paths = {path.resolve() for source in sources for path in source.files}
    for path in output_paths:
        if path and path.resolve() in input_paths:
            raise MocodadError(f"{path} is an input of this command: give -o another path")

    clips = read_with_progress(sources, reader_options, DEFAULT_FPS)
    # A single clip is read and validated in full before any of it is written.
    for clip, path in zip(clips if len(sources) > 1 else list(clips), output_paths, strict=True):
        if path is None:
            _write_messages(clip, sys.stdout.buffer)
        else:
            _save_clip(clip, path)
    if output:
        print_status(f"Wrote {output}")


def _save_clip(clip: Clip, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic_writer(path) as file:
        is_gzip = path.suffix.lower() == ".gz"
        with gzip.GzipFile("", "wb", 1, file) if is_gzip else nullcontext(file) as stream:
            _write_messages(clip, stream)


def _write_messages(clip: Clip, file: BinaryIO | gzip.GzipFile) -> None:
    from mocodad.poses.messages import Header, to_line, to_messages

    file.write(Header.from_camera(clip.camera, clip.fps, clip.size).to_line())
    file.writelines(map(to_line, to_messages(clip)))
