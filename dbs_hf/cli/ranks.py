"""Coordination of the processes that torchrun or `accelerate launch` starts, through the launcher's key-value store.

There is no process group. Every wait polls the store, so that it also detects a failed rank and Ctrl-C.
"""

import json
import os
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count, repeat
from typing import Any

lazy import torch.distributed

type Submit = Callable[[list[Any]], None]

HEARTBEAT_TIMEOUT_SECONDS = 60
JOIN_TIMEOUT_SECONDS = 1800
_POLL_SECONDS = 0.02
_FRAME_BYTES = 2**20  # the store rejects a value above 8 MiB
_MAX_QUEUED_FRAMES = 256  # bounds the store's memory when rank 0 writes more slowly than the ranks generate
_JOIN_QUEUE = "dbs-hf/join"


class RankGroup:
    """A job of one process. `StoreRankGroup` has the same interface for several."""

    rank, size = 0, 1

    def all_gather(self, value: Any) -> list[Any]:
        """Wait for every rank's JSON-serialisable `value`, and return them in rank order."""
        return [value]

    def iter_claims(self, sequence_name: str) -> Iterator[bool]:
        """Yield whether this rank owns each task of a sequence that all ranks traverse. Each task has one owner."""
        return repeat(True)

    @contextmanager
    def collect_results(self, consume: Submit) -> Iterator[Submit]:
        """Yield a function that passes a list of JSON-serialisable results to `consume` on rank 0."""
        yield consume


class StoreRankGroup(RankGroup):
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._launcher_store = store
        self._round_ids = count()  # equal on all ranks, since they make the same sequence of calls
        self._store = self._join_attempt()

    def all_gather(self, value: Any) -> list[Any]:
        round_id = next(self._round_ids)
        keys = [f"gather/{round_id}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(value))
        self._wait_until(lambda: self._store.check(keys))
        return list(map(json.loads, self._store.multi_get(keys)))

    def iter_claims(self, sequence_name: str) -> Iterator[bool]:
        key, ticket = f"tickets/{sequence_name}", -1
        for task_index in count():
            if ticket < task_index:  # the counter has passed every earlier task, so the new ticket is not below this
                self._raise_if_failed()
                ticket = self._store.add(key, 1) - 1
            yield ticket == task_index

    @contextmanager
    def collect_results(self, consume: Submit) -> Iterator[Submit]:
        if self.rank:
            yield self._send_results
            self.all_gather(None)
            return
        lock, is_stopped = threading.Lock(), threading.Event()

        def consume_exclusively(results: list[Any]) -> None:
            with lock:
                consume(results)

        def submit_local_results(results: list[Any]) -> None:
            if receiver.done():
                receiver.result()  # raises the thread's error
            consume_exclusively(results)
            self._raise_if_failed()

        with ThreadPoolExecutor(1) as executor:
            receiver = executor.submit(self._receive_results, consume_exclusively, is_stopped)
            try:
                with self._publish_errors():  # before the receiver stops, so that no later batch is wasted
                    yield submit_local_results
                self.all_gather(None)  # every rank has queued all its results
            finally:
                is_stopped.set()
                receiver.result()

    @contextmanager
    def monitor_ranks(self) -> Iterator[None]:
        """Send heartbeats while the block runs, and make an error in it stop the other ranks."""
        is_stopped = threading.Event()
        thread = threading.Thread(target=self._exchange_heartbeats, args=[is_stopped])
        thread.start()
        try:
            with self._publish_errors():
                yield
                self.all_gather(None)
                self._store.add("exited", 1)
                if not self.rank:  # it hosts the store where the launcher has none
                    self._wait_until(lambda: self._store.add("exited", 0) == self.size)
        finally:
            is_stopped.set()
            thread.join()

    def _join_attempt(self) -> Any:
        """Return a namespace of the store that only the processes of this attempt share.

        The store outlives a restart, and torchrun's restart count differs between nodes. So rank 0 draws the
        namespace, and sends it to the random reply key of each other rank. Replies to earlier attempts are unread.
        """
        store, token, deadline = self._launcher_store, uuid.uuid4().hex, time.monotonic() + JOIN_TIMEOUT_SECONDS

        def wait_for_ranks() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"not all {self.size} ranks started within {JOIN_TIMEOUT_SECONDS} seconds")
            time.sleep(_POLL_SECONDS)

        if self.rank:
            store.queue_push(_JOIN_QUEUE, reply_key := f"dbs-hf/reply/{token}")
            while not store.check([reply_key]):
                wait_for_ranks()
            token = store.get(reply_key).decode()
        namespace = torch.distributed.PrefixStore(f"dbs-hf/{token}", store)
        namespace.add(f"heartbeat/{self.rank}", 1)
        namespace.add("joined", 1)
        while namespace.add("joined", 0) < self.size:
            if not self.rank and store.queue_len(_JOIN_QUEUE):
                store.set(store.queue_pop(_JOIN_QUEUE).decode(), token)
            else:
                wait_for_ranks()
        return namespace

    def _exchange_heartbeats(self, is_stopped: threading.Event) -> None:
        """Detect a killed rank on another node, which the local torchrun agent does not.

        The timeout counts this thread's iterations, so that a job can be suspended as a whole.
        """
        peers = [0] if self.rank else list(range(1, self.size))
        last_changes: dict[int, tuple[bytes, int]] = {}  # by rank: its counter, and the iteration that first read it
        with suppress(torch.distributed.DistError):  # the main thread reports a lost connection
            for iteration in count():
                if is_stopped.wait(1):
                    return
                self._store.add(f"heartbeat/{self.rank}", 1)
                counters = self._store.multi_get([f"heartbeat/{rank}" for rank in peers])
                for rank, counter in zip(peers, counters, strict=True):
                    if rank not in last_changes or last_changes[rank][0] != counter:
                        last_changes[rank] = counter, iteration
                    elif iteration - last_changes[rank][1] >= HEARTBEAT_TIMEOUT_SECONDS:
                        self._publish_failure(f"rank {rank} sent no heartbeat for {HEARTBEAT_TIMEOUT_SECONDS} seconds")
                if not self.rank and self._launcher_store.queue_len(_JOIN_QUEUE):
                    self._publish_failure("another rank was restarted")

    def _send_results(self, results: list[Any]) -> None:
        """Queue a line of JSON as frames of the form `rank data`. The frames of different ranks may interleave."""
        data = json.dumps(results).encode() + b"\n"
        for start in range(0, len(data), _FRAME_BYTES):
            self._wait_until(lambda: self._store.queue_len("results") < _MAX_QUEUED_FRAMES)
            self._store.queue_push("results", b"%d %b" % (self.rank, data[start : start + _FRAME_BYTES]))
        self._raise_if_failed()

    def _receive_results(self, consume: Submit, is_stopped: threading.Event) -> None:
        """Pass all the queued results to one call of `consume`, so that they share a commit."""
        buffers: defaultdict[bytes, bytearray] = defaultdict(bytearray)  # by rank
        with self._publish_errors():
            while True:
                is_last_poll, results = is_stopped.wait(_POLL_SECONDS), []
                for _ in range(self._store.queue_len("results")):
                    rank, _, data = self._store.queue_pop("results").partition(b" ")
                    buffers[rank] += data
                    if data.endswith(b"\n"):
                        results += json.loads(buffers.pop(rank))
                if results:
                    consume(results)
                if is_last_poll:
                    return

    @contextmanager
    def _publish_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with suppress(torch.distributed.DistError):
                self._publish_failure(f"rank {self.rank} failed: {str(error) or type(error).__name__:.500}")
            raise

    def _publish_failure(self, message: str) -> None:
        self._store.compare_set("failure", "", message.encode(errors="replace"))  # keeps the first failure

    def _raise_if_failed(self) -> None:
        if self._store.check(["failure"]):
            raise ConnectionAbortedError(f"rank {self.rank} stops because {self._store.get('failure').decode()}")

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._raise_if_failed()
            time.sleep(_POLL_SECONDS)


def is_distributed() -> bool:
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE") or 1) > 1


@contextmanager
def join_ranks() -> Iterator[RankGroup]:
    if not is_distributed():
        yield RankGroup()
        return
    try:
        group = StoreRankGroup(*next(torch.distributed.rendezvous("env://")))
        with group.monitor_ranks():
            yield group
    except torch.distributed.DistError as error:
        reason = str(error).partition("\n")[0]
        raise ConnectionError(f"no connection to the launcher's store: {reason}") from error


def select_device(name: str | None) -> str | None:
    """Give each rank of a node its own GPU, unless `name` is another device or has an index."""
    if not is_distributed() or name not in (None, "cuda") or not torch.cuda.is_available():
        return name
    index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return f"cuda:{index}"
