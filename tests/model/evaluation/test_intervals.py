import numpy as np
import pytest

from mocodad.errors import MocodadError
from mocodad.evaluation.intervals import LabelIntervals
from mocodad.poses.clip import Clip

CLIP = Clip.from_tracks("01-0002", [], np.arange(2000), fps=25)


def read_abnormal_frames(directory, text, on_status=lambda line: None):
    """Return the frame indices of `CLIP` that the label table `text` marks as abnormal."""
    path = directory / "labels.csv"
    path.write_bytes(text.encode())
    intervals = LabelIntervals.from_file(path, ["01-0001", CLIP.name], on_status)
    return np.flatnonzero(intervals.build_mask(CLIP)).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "clip,start,end\n01-0002,50,1550\n",
        "\ufeffClip ; START ; End\r\n;;\r\n01-0002;50.0;1550.0\r\n\r\n",
        "Incidents from start to end of the video\n\nclip\tstart\tend\n01-0002\t50\t1550",
        "clip;first frame;last frame\n01-0002;5.0E+01;1.550",
        "sep=;\nclip;start;end\n01-0002;50;1550",
        "clip,track,kind,first_frame,last_frame\n01_0002,6,running,50,1550",
        'End,Notes,Video file,Start\n"1,550","ran, then fell",C:\\cctv\\01_0002.MP4,50',
        ",clip,start,end\n0,1-2,50,900\n1,1-2,800,1550\n2,01-0001,,",
        "clip,start,end,label\n01-0002,0,49,Normal walking\n01-0002,50,1550,fight",
        "clip,start,end\n01-0002,0:02,1:02",
        "clip,start,end\n01-0002,00:00:02.000,00:01:02",
        "clip,start,end\n01-0002,2 s,62sec",
        "clip;start;end\n01-0002;2;30,5\n01-0002;30;62",
        "clip,Start (s),End (s)\n01-0002,2,62",
        "clip,startTime,endTime\n01-0002,2,1:02",
        "clip,start (mm:ss),end (mm:ss)\n01-0002,00:02,01:02",
    ],
)
def test_table_variants_give_same_mask(tmp_path, text):
    assert read_abnormal_frames(tmp_path, text) == list(range(50, 1551))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "expected a header"),
        ("01-0002,50,60", "expected a header"),
        ("clip,start,end\nlobby,1,2", "line 2: the clip 'lobby' is not among 01-0001, 01-0002"),
        ("clip,start,end\n,1,2", "line 2: the clip's name is missing"),
        ("clip,start,end\n01-0002,9,2", "clip 01-0002: the end, 2, is before"),
        ("clip,start,end\n01-0002,9", "or times throughout, got ''"),
        ("clip,start,end\n01-0002,-1,2", "got '-1'"),
        ("clip,start,end\n01-0002,45,1:10", "45 could be a frame or seconds"),
        ("clip;start;end\n01-0002;50;1.550", "1.550 could be a frame or seconds"),
        ("clip,start,end\n01-0002,1,5,2,5", "line 2 has more cells"),
        ("clip,start_frame,end_frame\n01-0002,1.5,2", "expected a frame number"),
        ("clip,start_ms,end_ms\n01-0002,1000,2000", "which is frames or seconds"),
        ("clip,start a,start b,end\n01-0002,1,2,3", "could each be the start"),
        ("clip,start,end\n01-0002,2500,2600", "clip 01-0002 end at frame 1999"),
        ("clip,start,end\n01-0002,01:02:00,01:05:00", "a spreadsheet turns"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, text, expected_message):
    with pytest.raises(MocodadError, match=expected_message):
        read_abnormal_frames(tmp_path, text)


def test_interval_past_clip_end_is_truncated_with_warning(tmp_path):
    messages = []
    assert read_abnormal_frames(tmp_path, "clip,start,end\n01-0002,1998,2100", messages.append) == [
        1998,
        1999,
    ]
    assert "clip 01-0002 end at frame 1999" in messages[-1]


def test_intervals_shorter_than_window_warn(tmp_path):
    messages = []
    read_abnormal_frames(tmp_path, "clip,start,end\n01-0002,2,5", messages.append)
    assert "read in frames, every interval" in messages[0]
