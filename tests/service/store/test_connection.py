import asyncio
import gc
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from redis.crc import key_slot

from mocodad_service.metrics import Metrics
from mocodad_service.store.connection import StoreUnavailableError, Transaction, open_connection
from mocodad_service.store.keys import get_camera_key


def run_scenario(redis_url, scenario, timeout_seconds=60):
    async def main():
        async with open_connection(redis_url, timeout_seconds, Metrics()) as connection:
            return await scenario(connection)

    return asyncio.run(main())


def build_compare_and_set(value, *, expected):
    check = ("GET", "a"), expected
    return Transaction(0, [check], [("SET", "a", value)], reads=[("GET", "a")])


def test_repeated_or_stale_transaction_has_no_effect(redis_url):
    async def run_commands(connection):
        first = build_compare_and_set(b"\xff\x00", expected="")
        second = build_compare_and_set("é", expected=b"\xff\x00")
        assert await connection.execute_transactions([first, second]) == [
            [b"\xff\x00"],
            ["é".encode()],
        ]
        await connection.execute_command("SCRIPT FLUSH")
        assert await connection.execute_transactions([first, second]) == [None, None]
        assert await connection.execute_command("GET", "a") == "é".encode()

    run_scenario(redis_url, run_commands)


def test_full_store_is_failing_until_write_succeeds(redis_url):
    async def run_commands(connection):
        await connection.execute_pipeline([("CONFIG SET", "maxmemory", 1)])
        with pytest.raises(StoreUnavailableError):
            await connection.execute_transactions([build_compare_and_set(1, expected="")])
        assert await connection.execute_command("GET", "a") is None
        assert connection.is_failing
        assert not await connection.is_available()
        await connection.execute_pipeline([("CONFIG SET", "maxmemory", 0)])
        assert await connection.is_available()

    run_scenario(redis_url, run_commands)


def test_event_loop_stall_does_not_cause_timeout(redis_url):
    async def run_commands(connection):
        asyncio.get_running_loop().call_later(0.01, time.sleep, 3.1)
        return await connection.execute_pipeline([("BLPOP", "nothing", 0.1), ("PING",)])

    assert run_scenario(redis_url, run_commands, timeout_seconds=3) == [None, True]


def test_transactions_create_no_reference_cycles(redis_url):
    async def run_commands(connection):
        await connection.is_available()
        gc.collect()
        gc.disable()
        try:
            for _ in range(500):
                await connection.is_available()
            return gc.collect()
        finally:
            gc.enable()

    assert run_scenario(redis_url, run_commands) < 500


@given(st.text(min_size=1))
def test_camera_name_cannot_override_hash_tag(name):
    shard_slots = {key_slot(b"%d" % shard) for shard in range(64)}
    assert key_slot(get_camera_key("session", name).encode()) in shard_slots
