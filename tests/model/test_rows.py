import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mocodad.rows import Arena

# Each step appends rows to a slot, and then drops its oldest rows, or clears it if that is None.
STEPS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 40), st.none() | st.integers(0, 60)))


@given(STEPS)
def test_arena_keeps_each_slots_rows_while_regions_move(steps):
    arena, expected, next_value = Arena(np.int64), {slot: [] for slot in range(4)}, 0
    for slot in expected:
        arena.clear_slot(slot)
    for slot, added_count, dropped_count in steps:
        arena.reserve_rows(np.array([slot]), np.array([added_count]))
        span, values = arena.spans[slot], range(next_value, next_value + added_count)
        arena.columns[0][span.offset + span.end :][:added_count] = values
        span.end, next_value = span.end + added_count, values.stop
        expected[slot] += values
        if dropped_count is None:
            arena.clear_slot(slot, first_serial=next_value)
        else:
            span.start = min(span.start + dropped_count, span.end)
        del expected[slot][:dropped_count]
        assert {slot: arena.get_rows(slot)[0].tolist() for slot in expected} == expected


def test_sliding_rows_reuse_their_region():
    arena = Arena(np.int64)
    arena.clear_slot(0)
    for _ in range(10_000):
        arena.reserve_rows(np.array([0]), np.array([10]))
        span = arena.spans[0]
        span.end += 10
        span.start = max(span.end - 100, 0)
    assert len(arena.columns[0]) < 2000
