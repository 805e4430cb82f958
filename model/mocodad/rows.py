"""Typed rows of NumPy structured arrays, and arrays in which many owners each have a region."""

import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, Protocol, cast, get_args, get_type_hints, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

type _Indices = NDArray[np.int64]

# A region has room for at least this many times its rows, so they move only now and then.
_MIN_HEADROOM_FACTOR = 1.25
_GROWTH_FACTOR = 4


class Rows[T](Protocol):
    """A structured array. Python and kernels access a row's fields as the attributes of `T`."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[T]: ...
    @overload
    def __getitem__(self, key: int | np.integer, /) -> T: ...
    @overload
    def __getitem__(self, key: str, /) -> NDArray[Any]: ...
    @overload
    def __getitem__(self, key: slice | NDArray[Any], /) -> Rows[T]: ...
    def __setitem__(self, key: Any, value: Any, /) -> None: ...
    def tobytes(self) -> bytes: ...


def _build_dtype(row_type: type) -> np.dtype[Any]:
    """Return the dtype for a class's annotations. An array field is `Annotated[_, dtype]`."""
    hints = get_type_hints(row_type, include_extras=True)
    fields = [(name, (get_args(hint) or [hint])[-1]) for name, hint in hints.items()]
    return np.dtype((np.record, np.dtype(fields, align=True)))


get_dtype: Callable[[type], np.dtype[Any]] = cache(_build_dtype)


def create_rows[T](row_type: type[T], count: int) -> Rows[T]:
    return cast(Rows[T], np.zeros(count, get_dtype(row_type)))


def decode_rows[T](row_type: type[T], content: bytes) -> Rows[T]:
    return cast(Rows[T], np.frombuffer(bytearray(content), get_dtype(row_type)))


def extend_rows[A](rows: A, count: int) -> A:
    """Return a copy of the array `rows` with `count` rows, of which the added ones are zero."""
    original = np.asarray(rows)
    shape = count, *original.shape[1:]
    # NumPy would request huge pages, so a row's first write would stall for hundreds of others.
    memory = mmap.mmap(-1, max(math.prod(shape) * original.itemsize, 1), access=mmap.ACCESS_COPY)
    extended = np.ndarray(shape, original.dtype, memory)
    _get_bytes(extended[: len(original)])[:] = _get_bytes(original)
    return cast(A, extended)


class Span:
    """An owner's rows in an `Arena`, which have the serial numbers from `start` up to `end`.

    A row's index is `offset` plus its serial number. Rows move, but their serial numbers never
    change. `end` may grow up to `limit`.
    """

    offset: int
    start: int
    end: int
    limit: int


class Arena:
    """Parallel arrays, in which each owner has a contiguous region that grows at its end.

    An owner is identified by its slot, which is its index in `spans`. A region's capacity is a
    power of two, so that freed regions can be reused. Rows that were never written take no memory.
    """

    def __init__(self, *dtypes: DTypeLike, row_count: int = 0) -> None:
        self.columns: list[Any] = [extend_rows(np.zeros(0, dtype), row_count) for dtype in dtypes]
        self.spans = create_rows(Span, 0)
        self._regions: dict[int, range] = {}
        self._free_regions: dict[int, list[range]] = defaultdict(list)
        self._used_count = 0

    def clear_slot(self, slot: int, first_serial: int = 0) -> None:
        """Create or empty a slot, so that its next row gets the serial number `first_serial`."""
        if slot >= len(self.spans):
            self.spans = extend_rows(self.spans, 2 * slot + 1)
        region = self._regions.setdefault(slot, range(0))
        offset, limit = region.start - first_serial, first_serial + len(region)
        self.spans[slot] = offset, first_serial, first_serial, limit

    def get_rows(self, slot: int, start: int = 0, end: int | None = None) -> list[Any]:
        """Return each column's view of a slot's rows, or of those from `start` up to `end`.

        The views are valid until the next call of `reserve_rows`.
        """
        offset, first, last, _ = np.asarray(self.spans).item(slot)
        rows = slice(offset + max(start, first), offset + max(last if end is None else end, first))
        return [column[rows] for column in self.columns]

    def replace_rows(self, slot: int, columns: Sequence[Any], first_serial: int = 0) -> None:
        """Replace a slot's rows by `columns`, each of which is an array or its bytes."""
        arrays = [
            np.frombuffer(rows, column.dtype).reshape(-1, *column.shape[1:])
            for rows, column in zip(columns, self.columns, strict=True)
        ]
        self.clear_slot(slot, first_serial)
        if row_count := len(arrays[0]):
            self.reserve_rows(np.array([slot]), np.array([row_count]))
            self.spans[slot].end += row_count
            for view, rows in zip(self.get_rows(slot), arrays, strict=True):
                view[:] = rows

    def reserve_rows(
        self, slots: _Indices, counts: _Indices, forecast: Callable[[int], float] = lambda _: 0
    ) -> None:
        """Make room for `counts` more rows in each of `slots`, which must be distinct.

        `forecast(index)` is the number of rows that `slots[index]` is expected to reach.
        """
        is_full = self.spans["end"][slots] + counts > self.spans["limit"][slots]
        for index in is_full.nonzero()[0].tolist():
            slot = int(slots[index])
            _, start, end, _ = np.asarray(self.spans).item(slot)
            row_count = max(end - start + int(counts[index]), forecast(index))
            capacity = 1 << round(row_count * _MIN_HEADROOM_FACTOR).bit_length()
            live_rows, region = self.get_rows(slot), self._regions[slot]
            if not capacity <= len(region) <= 2 * capacity:
                self._free_regions[len(region)] += [region] if region else []
                self._regions[slot] = region = self._allocate_region(capacity)
            for column, rows in zip(self.columns, live_rows, strict=True):
                _get_bytes(column[region.start : region.start + len(rows)])[:] = _get_bytes(rows)
            self.spans[slot] = region.start - start, start, end, start + len(region)

    def _allocate_region(self, capacity: int) -> range:
        if free_regions := self._free_regions[capacity]:
            return free_regions.pop()
        start, self._used_count = self._used_count, self._used_count + capacity
        if self._used_count > len(self.columns[0]):
            row_count = _GROWTH_FACTOR * self._used_count
            self.columns = [extend_rows(column[:start], row_count) for column in self.columns]
        return range(start, self._used_count)


def _get_bytes(rows: NDArray[Any]) -> NDArray[np.uint8]:
    """NumPy copies structured rows field by field, which is many times slower."""
    return rows.reshape(-1).view(np.uint8)
