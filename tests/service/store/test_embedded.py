import os
import shutil
import signal

import pytest
import redis

from mocodad.poses.simulator import simulate
from tests.service.harness import make_messages, run_server, run_store


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=lambda value: value.name
)
@pytest.mark.slow
def test_sessions_are_persisted_only_on_shutdown(tmp_path, stop_signal):
    messages = make_messages(simulate(seed=0, seconds=20, people=3).clip, seq=True)

    def get_aof_size():
        return sum(file.stat().st_size for file in tmp_path.glob("*/store/appendonlydir/*"))

    with run_server(tmp_path) as server:
        with server.connect_camera("busy", session="s") as camera:
            camera.request_reply(messages[0])
            initial_size = get_aof_size()
            replies = camera.request_replies(messages[1:-1])
            # The `camera.online` write is durable, and may reach the file late.
            assert 0 < initial_size <= get_aof_size() < initial_size + 10 * len(messages)
        server.process.send_signal(stop_signal)
        server.process.wait()
    with run_server(tmp_path) as server, server.connect_camera("busy", session="s") as camera:
        repeated_reply, reply = camera.request_replies(messages[-2:])
    assert (repeated_reply, reply["warnings"], reply["score"] > 0) == (replies[-1], [], True)


@pytest.mark.slow
def test_session_survives_restart_of_service_and_external_redis(tmp_path, runner_clip):
    messages = make_messages(runner_clip, seq=True)
    for batch in (messages[:20], messages[20:30]):
        with (
            run_store(tmp_path / "redis") as url,
            run_server(tmp_path, "--redis-url", url) as server,
            server.connect_camera("c", session="s") as camera,
        ):
            replies = camera.request_replies(batch)
            server.process.terminate()
            server.process.wait()
        (tmp_path / "redis/store/appendonly.aof").unlink()  # An external Redis has no snapshot.
    assert (replies[0]["warnings"], replies[0]["score"] > 0) == ([], True)


def write_keys_and_kill(directory, key_count):
    """Write `key_count` keys, then kill the store's process to simulate a power failure."""
    with run_store(directory) as url, redis.from_url(url) as store:
        store.config_set("appendfsync", "always")
        for key in range(key_count):
            store.set(key, "x" * 1000)
        os.kill(store.info()["process_id"], signal.SIGKILL)


def read_keys(directory):
    with run_store(directory) as url, redis.from_url(url) as store:
        return sorted(map(int, store.keys()))


def zero_last_block(path):
    content = path.read_bytes()[:-4096].ljust(path.stat().st_size, b"\0")
    path.write_bytes(content)
    return content


@pytest.mark.parametrize(("key_count", "remaining_count"), [(20, 16), (2, 0)])
def test_zeroed_aof_tail_is_truncated_and_original_kept(tmp_path, key_count, remaining_count):
    write_keys_and_kill(tmp_path, key_count)
    corrupt_content = zero_last_block(*tmp_path.glob("store/appendonlydir/*.incr.aof"))
    assert read_keys(tmp_path) == list(range(remaining_count))
    copy_paths = tmp_path.glob("store/damaged-*/*.incr.aof")
    assert [path.read_bytes() for path in copy_paths] == [corrupt_content]


def test_corrupt_snapshot_falls_back_to_aof(tmp_path):
    write_keys_and_kill(tmp_path, 500)
    read_keys(tmp_path)
    zero_last_block(tmp_path / "store/appendonly.aof")
    assert read_keys(tmp_path) == list(range(500))


def test_suspended_store_saves_and_exits(tmp_path):
    with run_store(tmp_path) as url, redis.from_url(url) as store:
        store.set(1, 1)
        os.kill(store.info()["process_id"], signal.SIGSTOP)
    assert ((tmp_path / "store/appendonly.aof").exists(), read_keys(tmp_path)) == (True, [1])


def test_restart_compacts_aof_on_full_disk(small_disk):
    def overwrite_until_full():
        while True:
            store.set(1, "x" * 10_000)

    with (
        run_store(small_disk) as url,
        redis.from_url(url) as store,
        pytest.raises(redis.ResponseError, match="No space left"),
    ):
        overwrite_until_full()
    with run_store(small_disk) as url, redis.from_url(url) as store:
        assert (len(store.get(1)), store.set(2, 2)) == (10_000, True)
    assert shutil.disk_usage(small_disk).used < 2**19
