"""The connection to Redis. Every round trip has a timeout, so a failing Redis blocks nothing."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import batched, chain
from typing import Any, NoReturn

import msgpack
from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisClusterException

from mocodad.errors import MocodadError
from mocodad_service.metrics import Metrics
from mocodad_service.store.keys import SHARDS, get_shard_key
from mocodad_service.store.timeout import limit_duration

logger = logging.getLogger(__name__)

# The timeout for calls where failing is worse than waiting, such as reading a session or starting
# the service.
_LONG_TIMEOUT_SECONDS = 3.0
# A timeout is extended by the time to send its call at this rate, because whole sessions are
# written after an outage.
_MIN_BYTES_PER_SECOND = 5e6
_MAX_TRANSACTIONS_PER_CALL = 64
_PROBE_INTERVAL_SECONDS = 0.25
_CLUSTER_POLL_INTERVAL_SECONDS = 0.5
_MIN_LOG_INTERVAL_SECONDS = 10
_REDIS_ERRORS = RedisError, RedisClusterException, OSError

type Command = Sequence[Any]
type Check = tuple[Command, bytes | str | int]
type Fields = dict[str, bytes]


class StoreUnavailableError(Exception):
    pass


@dataclass(slots=True)
class Transaction:
    """Commands on one shard, which run atomically.

    Each of the `checks` is a command and its expected reply, with "" for nil. The
    `unlogged` writes run first and stay out of the append-only file, so a crash of the store undoes
    them. The `logged` writes are durable. The `reads` run last, and their replies are returned.
    """

    shard: int
    checks: list[Check] = field(default_factory=list)
    unlogged: list[Command] = field(default_factory=list)
    logged: list[Command] = field(default_factory=list)
    reads: list[Command] = field(default_factory=list)

    def as_durable(self) -> Transaction:
        return Transaction(self.shard, self.checks, [], [*self.unlogged, *self.logged], self.reads)


def _pack_transactions(transactions: Iterable[Transaction]) -> bytes:
    parts = [
        (transaction.checks, transaction.unlogged, transaction.logged, transaction.reads)
        for transaction in transactions
    ]
    packed: bytes = msgpack.packb(parts, use_bin_type=False)  # Redis has no bin type.
    return packed


def to_fields(reply: Sequence[bytes] | dict[bytes, bytes]) -> Fields:
    """Convert a hash reply, which a pipeline returns as a dict and a transaction as a flat list."""
    if isinstance(reply, dict):
        return {name.decode(): value for name, value in reply.items()}
    return dict(zip(map(bytes.decode, reply[::2]), reply[1::2], strict=True))


def to_milliseconds(reply: Sequence[bytes]) -> int:
    """Convert the reply to Redis's TIME command to Unix milliseconds."""
    return int(reply[0]) * 1000 + int(reply[1]) // 1000


class StoreConnection:
    """A Redis client. `timeout_seconds` limits the round trips that a camera's reply waits for.

    After a failure, `is_failing` stays true until a probe write succeeds, which `monitor_recovery`
    retries. `failed_at` is the monotonic time of the last failure.
    """

    def __init__(
        self, redis: Redis | RedisCluster, timeout_seconds: float, metrics: Metrics
    ) -> None:
        self.is_failing, self.failed_at = False, -math.inf
        self._is_outage_logged, self._outage_logged_at = False, -math.inf
        self._redis, self.metrics = redis, metrics
        self._open_batches: dict[bool, tuple[list[Transaction], asyncio.Task[list[Any]]]] = {}
        self._urgent_timeout_seconds = timeout_seconds
        self._default_timeout_seconds = max(timeout_seconds, _LONG_TIMEOUT_SECONDS)
        self._script = redis.register_script(
            files(__package__).joinpath("transaction.lua").read_text(encoding="utf-8")
        )
        metrics.store_up.set_function(lambda: not self.is_failing)

    async def execute_command(self, *command: object) -> Any:
        [reply] = await self.execute_pipeline([command])
        return reply

    async def execute_transaction(self, transaction: Transaction) -> list[Any] | None:
        """Return the replies to the transaction's reads, or None if a check failed.

        Calls in one iteration of the event loop share a round trip, as when many cameras connect.
        Reads are not mixed with writes, because they succeed even on a full store.
        """
        has_writes = bool(transaction.unlogged or transaction.logged)

        async def execute_batch() -> list[Any]:
            transactions, _ = self._open_batches.pop(has_writes)
            return await self.execute_transactions(transactions)

        if has_writes not in self._open_batches:
            self._open_batches[has_writes] = [], asyncio.create_task(execute_batch())
        transactions, task = self._open_batches[has_writes]
        transactions.append(transaction)
        index = len(transactions) - 1
        replies: list[Any] | None = (await asyncio.shield(task))[index]
        return replies

    async def execute_pipeline(
        self, commands: Iterable[Command], *, ignored_error: str | None = None
    ) -> list[Any]:
        """Run commands in one round trip. An error that contains `ignored_error` is not raised."""
        pipeline = self._redis.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        async with self._track_round_trip(self._default_timeout_seconds):
            replies = list(await pipeline.execute(raise_on_error=False))
            for reply in replies:
                if not isinstance(reply, Exception):
                    continue
                if not (ignored_error and ignored_error in str(reply)):
                    raise reply
        return replies

    async def execute_transactions(
        self, transactions: Iterable[Transaction], *, is_urgent: bool = False
    ) -> list[Any]:
        """Run transactions, and return each one's replies, or None where a check failed.

        `is_urgent` selects the short timeout, for calls that a camera's reply waits for.
        """
        # On a cluster, a script may use the keys of only one slot.
        call_size = 1 if isinstance(self._redis, RedisCluster) else _MAX_TRANSACTIONS_PER_CALL
        calls = [
            (get_shard_key(group[0].shard, "events"), _pack_transactions(group))
            for group in batched(transactions, call_size, strict=False)
        ]
        if not calls:
            return []
        base_seconds = self._urgent_timeout_seconds if is_urgent else self._default_timeout_seconds
        transfer_seconds = sum(len(payload) for _, payload in calls) / _MIN_BYTES_PER_SECOND
        async with self._track_round_trip(base_seconds + transfer_seconds):
            replies = await self._run_scripts(calls)
        return list(chain.from_iterable(replies))

    async def _run_scripts(self, calls: list[tuple[str, bytes]]) -> list[Any]:
        """Run the script on each (key, payload). Calling the script object loads it if needed."""
        if len(calls) == 1:
            [(key, payload)] = calls
            return [await self._script([key], [payload])]
        pipeline = self._redis.pipeline(transaction=False)
        for key, payload in calls:
            pipeline.execute_command("EVALSHA", self._script.sha, 1, key, payload)
        replies = list(await pipeline.execute(raise_on_error=False))
        for index, reply in enumerate(replies):
            if isinstance(reply, NoScriptError):
                [replies[index]] = await self._run_scripts([calls[index]])
            elif isinstance(reply, Exception):
                raise reply
        return replies

    async def wait_for_entries(self, last_ids: Mapping[str, bytes], timeout_seconds: float) -> bool:
        """Wait for a newer entry in any stream. `last_ids` maps each stream's key to an entry ID.

        Return whether there may be one. On a cluster, this only sleeps and returns True.
        """
        # One command cannot read keys in several cluster slots.
        if isinstance(self._redis, RedisCluster):
            return await asyncio.sleep(_CLUSTER_POLL_INTERVAL_SECONDS, result=True)
        command = "XREAD", "COUNT", 1, "BLOCK", round(1000 * timeout_seconds), "STREAMS"
        try:
            async with limit_duration(timeout_seconds + _LONG_TIMEOUT_SECONDS):
                reply = await self._redis.execute_command(*command, *last_ids, *last_ids.values())
                return bool(reply)
        except _REDIS_ERRORS as error:
            raise StoreUnavailableError from error

    async def is_available(self) -> bool:
        """Return whether every node accepts a write. A read succeeds even on a full store."""
        shards = SHARDS if isinstance(self._redis, RedisCluster) else [0]
        probes = (
            Transaction(shard, unlogged=[("SET", get_shard_key(shard, "probe"), 1, "PX", 1)])
            for shard in shards
        )
        with suppress(StoreUnavailableError):
            await self.execute_transactions(probes, is_urgent=True)
            if self._is_outage_logged:
                logger.info("the store has recovered")
            self.is_failing = self._is_outage_logged = False
        return not self.is_failing

    async def require_no_eviction(self) -> None:
        """Raise `MocodadError` if Redis deletes keys when it is full, which it would not report."""
        with suppress(*_REDIS_ERRORS):  # The outage is reported by the next write.
            async with limit_duration(self._default_timeout_seconds):
                policy = (await self._redis.info("memory")).get("maxmemory_policy", "noeviction")
            if policy != "noeviction":
                raise MocodadError(
                    f"Redis has maxmemory-policy {policy}, under which it deletes incidents when "
                    "it is full: set maxmemory-policy to noeviction"
                )

    async def monitor_recovery(self) -> NoReturn:
        while True:
            await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
            if self.is_failing:
                await self.is_available()

    @asynccontextmanager
    async def _track_round_trip(self, timeout_seconds: float) -> AsyncIterator[None]:
        """Apply the timeout, record the latency, and convert errors to `StoreUnavailableError`."""
        start_time = time.perf_counter()
        try:
            async with limit_duration(timeout_seconds):
                yield
        except _REDIS_ERRORS as error:
            self.metrics.store_errors.inc()
            # A store that keeps failing and recovering must not flood the log.
            next_log_time = self._outage_logged_at + _MIN_LOG_INTERVAL_SECONDS
            if not self._is_outage_logged and time.monotonic() > next_log_time:
                logger.warning("the store is unavailable", extra={"reason": _describe_error(error)})
                self._is_outage_logged, self._outage_logged_at = True, time.monotonic()
            self.is_failing, self.failed_at = True, time.monotonic()
            raise StoreUnavailableError from error
        self.metrics.store_latency.observe(time.perf_counter() - start_time)


def _describe_error(error: Exception) -> str:
    # A pipeline's error quotes its command, which holds poses.
    return str(error).rpartition("caused error: ")[2] or "timed out"


@asynccontextmanager
async def open_connection(
    url: str, timeout_seconds: float, metrics: Metrics
) -> AsyncIterator[StoreConnection]:
    """Connect to `url`, which names a single Redis or any node of a cluster."""
    try:
        # The default pool raises when it is full, and the default retries stall for seconds.
        pool = BlockingConnectionPool.from_url(
            url, max_connections=64, timeout=None, socket_timeout=None, retry=Retry(NoBackoff(), 0)
        )
    except ValueError:
        # The parser's own message can quote part of the password.
        raise MocodadError("expected a Redis URL such as redis://HOST:6379/0") from None
    async with AsyncExitStack() as stack:
        redis: Redis | RedisCluster = await stack.enter_async_context(Redis.from_pool(pool))
        try:
            async with limit_duration(max(timeout_seconds, _LONG_TIMEOUT_SECONDS)):
                if (await redis.info("cluster")).get("cluster_enabled"):
                    redis = await stack.enter_async_context(_create_cluster_client(url))
        except (*_REDIS_ERRORS, TypeError) as error:
            options = pool.connection_kwargs
            tcp_address = f"{options.get('host', '')}:{options.get('port', 6379)}"
            address = options.get("path") or tcp_address
            raise MocodadError(f"cannot use Redis at {address}: {_describe_error(error)}") from None
        yield StoreConnection(redis, timeout_seconds, metrics)


def _create_cluster_client(url: str) -> RedisCluster:
    """Set socket timeouts, because the client discovers a new primary only after an error."""
    return RedisCluster.from_url(
        url,
        socket_timeout=1,
        socket_connect_timeout=1,
        retry=Retry(NoBackoff(), 1),
        require_full_coverage=False,
        max_connections=10_000,
    )
