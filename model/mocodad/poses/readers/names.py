"""Synonym matching for column headings, JSON keys and array names."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import PurePath

from mocodad.errors import MocodadError
from mocodad.options import MAX_FRAME_NUMBER
from mocodad.poses.readers.text import split_number
from mocodad.poses.skeleton import JOINT_NAMES
from mocodad.spreadsheets import split_words


def _split_synonyms(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Each group is in order of priority.
FRAME = _split_synonyms("frame image")
TRACK = _split_synonyms("track tracking tracker tid person pid actor subject object idx id")
_TIME_UNITS = _split_synonyms("seconds sec secs ms msec millis milliseconds")
TIME = _split_synonyms("time timestamp ts t pts datetime") + _TIME_UNITS
CLIP = _split_synonyms("clip video camera file filename source")
JOINT_KEYS = _split_synonyms(
    "keypoints posekeypoints2d posekeypoints kps kpts joints landmarks poselandmarks landmark"
)
PEOPLE = _split_synonyms("people persons instances")
# The JSON keys whose value is a pose's joints, or nested poses.
CONTAINER_KEYS = JOINT_KEYS + PEOPLE + _split_synonyms("poses frames tracks instanceinfo")
CONTAINER_KEYS += _split_synonyms("detections annotations predictions results pose data")
CONFIDENCE = _split_synonyms(
    "visibility visible vis v confidence confidences conf confs c score scores s probability "
    "prob p likelihood presence"
)
_QUALIFIERS = _split_synonyms("id ids idx index indices no nr num number count name path")
LABELS = _split_synonyms("class label action activity part type") + CLIP + _QUALIFIERS
DEPTH = _split_synonyms("z depth")

_JOINT_QUALIFIERS = {*_split_synonyms("kp kpt keypoint keypoints joint landmark pose px norm")}
# The words ignored in a name, as in `frame time (ms)`. `num_keypoints` must not match a container.
_IGNORED_WORDS = {
    TIME: (*_QUALIFIERS, *_TIME_UNITS, "frame", "s", "us", "ns"),
    CONFIDENCE: (*_QUALIFIERS, *_JOINT_QUALIFIERS),
    CONTAINER_KEYS: ("list",),
}
_SIDES = {"l": "left", "r": "right"}


def find_index(names: Sequence[str], synonyms: tuple[str, ...]) -> int | None:
    """Return the index of the name that matches `synonyms`, as `Frame ID` matches `frame`."""
    ignored_words = {*_IGNORED_WORDS.get(synonyms, _QUALIFIERS)}
    normalised_names = []
    for words in map(split_words, names):
        significant_words = [word for word in words if word not in ignored_words]
        normalised_names.append("".join(significant_words or words))
    for synonym in synonyms:
        for index, name in enumerate(normalised_names):
            if name in (synonym, f"{synonym}id"):
                return index
    return None


def find_coco_indices(names: Sequence[str]) -> list[int | None]:
    """Return the index of each COCO joint among `names`, such as `LEFT_WRIST` or `kp LWrist`."""
    index_by_words = {}
    for index, name in enumerate(names):
        words = frozenset(_SIDES.get(word, word) for word in split_words(name))
        index_by_words[words - _JOINT_QUALIFIERS] = index
    return [index_by_words.get(frozenset(name.split("_"))) for name in JOINT_NAMES]


def parse_frame_number(value: object) -> int:
    """Parse a number, a numeric string or a file name such as `frame_12.jpg`."""
    number = _extract_number(value) if isinstance(value, str) else value
    if not isinstance(number, int | float) or not 0 <= number <= MAX_FRAME_NUMBER or number % 1:
        raise MocodadError(f"expected a frame number, got {value!r:.40}")
    return int(number)


@lru_cache(maxsize=1)  # The poses of one frame are consecutive.
def _extract_number(text: str) -> float | None:
    is_numeric = text.replace(".", "", 1).isdecimal()
    return float(text) if is_numeric else split_number(PurePath(text).stem)[1]


def make_unknown_value_error(name: str) -> MocodadError:
    return MocodadError(
        f"unknown joint value {name!r:.40} besides x and y: rename it to confidence, or remove it"
    )
