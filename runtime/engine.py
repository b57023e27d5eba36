"""The text-level front end of the ranks. It lives in the calling process, and imports no torch."""

import asyncio
import itertools
import socket
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import uvloop

from bringup.errors import InputError
from bringup.runtime import watchdog
from bringup.runtime.config import EngineConfig, Progress
from bringup.runtime.processes import (
    EngineError,
    LocalProcess,
    Process,
    RankProcess,
    send_orders,
    stacks_of,
    stop_all,
)
from bringup.runtime.query import Completion, Delta, Query
from bringup.runtime.remote import RemoteProcess, await_ranks
from bringup.runtime.request import ExpertActivity, Finish, Profile, RankInfo, Request, Round, Score
from bringup.runtime.tokenizer import Detokenizer, load_tokenizer
from bringup.runtime.worker import Loading, RankLoader, Start, load_rank

T = TypeVar("T")

EXIT_SECONDS = 2.0  # that healthy ranks get to close before they are killed
LOADING_SECONDS = 900.0  # the least that one layer, or compiling, may take before it is a stall
MOST_ROUNDS = 10_000  # of online rebalancing that are kept apart


def _ignore(done: int, total: int) -> None:
    pass


class Stream:
    """The tokens of queries submitted together. Each item is all that came since the last."""

    def __init__(self, prompt_tokens: list[int]) -> None:
        self.prompt_tokens = prompt_tokens
        self._deltas: list[Delta] = []
        self._error: Exception | None = None
        self._news = asyncio.Event()
        self._unfinished = len(prompt_tokens)

    def put(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._unfinished -= delta.finish is not None
        self._news.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._news.set()

    def __aiter__(self) -> AsyncIterator[list[Delta]]:
        return self

    async def __anext__(self) -> list[Delta]:
        while not self._deltas:
            if self._error:
                raise self._error
            if not self._unfinished:
                raise StopAsyncIteration
            self._news.clear()
            await self._news.wait()
        deltas, self._deltas = self._deltas, []
        return deltas

    async def collect(self, progress: Progress = _ignore) -> list[Completion]:
        parts: list[list[Delta]] = [[] for _ in self.prompt_tokens]
        done: dict[int, Completion] = {}
        async for deltas in self:
            for delta in deltas:
                (own := parts[delta.query]).append(delta)
                if delta.finish:
                    text, tokens = "".join(d.text for d in own), [d.token for d in own]
                    prompt_tokens = self.prompt_tokens[delta.query]
                    scores = tuple(score for d in own for score in d.scores)
                    done[delta.query] = Completion(
                        text, tokens, delta.finish, prompt_tokens, len(tokens), scores
                    )
                    progress(len(done), len(parts))
        return [done[query] for query in range(len(parts))]


class _Running(NamedTuple):
    stream: Stream
    query: int
    rank: int
    text: Detokenizer


class Engine:
    """`with Engine(config) as engine:` starts a process for each rank, and always stops them.

    It owns an event loop in the calling thread. `generate` blocks; coroutines go through `run`.
    """

    def __init__(
        self, config: EngineConfig, progress: Progress = _ignore, load: RankLoader = load_rank
    ) -> None:
        self.config = config
        self.error: Exception | None = None  # why the engine can serve no more
        self.rounds: deque[Round] = deque()  # of online rebalancing, until the caller takes them
        self.prompt_tokens = self.generated_tokens = 0  # running totals
        self._stall_seconds = max(config.stall_seconds, LOADING_SECONDS)
        self._progress = progress
        self._load = load
        self._ranks: list[RankProcess] = []
        self._listeners: list[asyncio.Task[None]] = []
        self._loaded = [0] * config.ranks
        self._replies: list[asyncio.Queue[Any]] = [asyncio.Queue() for _ in range(config.ranks)]
        self._failed = asyncio.Event()
        self._ids = itertools.count()
        self._running: dict[int, _Running] = {}
        self._requests_on = [0] * config.ranks
        self._send_scheduled = False

    def __enter__(self) -> Self:
        began = time.monotonic()
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bringup-")))
            self._runner = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
            stack.push(self._stop)
            self._start_ranks(folder)
            self.run(self._start())
            self._cleanup = stack.pop_all()
        self.startup_seconds = time.monotonic() - began - self.info.weights_seconds
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._runner.run(coroutine)

    def generate(self, queries: Sequence[Query], progress: Progress = _ignore) -> list[Completion]:
        async def complete() -> list[Completion]:
            with self.submit(queries) as stream:
                progress(0, len(queries))
                return await stream.collect(progress)

        return self.run(complete())

    @contextmanager
    def submit(self, queries: Sequence[Query]) -> Iterator[Stream]:
        """Starts all the queries or, if one is invalid, none. Leaving aborts the unfinished."""
        if self.error:
            raise self.error
        requests = [self._request(queries, position) for position in range(len(queries))]
        stream = Stream([len(request.prompt) for request in requests])
        for position, (query, request) in enumerate(zip(queries, requests, strict=True)):
            rank = self._requests_on.index(min(self._requests_on))
            text = Detokenizer(self.tokenizer, query.stop)
            self._running[request.id] = _Running(stream, position, rank, text)
            self._requests_on[rank] += 1
            self._ranks[rank].orders.add.append(request)
        self.prompt_tokens += sum(stream.prompt_tokens)
        self._send_soon()
        try:
            yield stream
        finally:
            for request in requests:
                self._retire(request.id, abort=True)

    async def activity(self) -> ExpertActivity:
        """Running totals, with the active slots summed over the ranks."""
        steps, slots = zip(*await self._ask("activity"), strict=True)
        return ExpertActivity(max(steps), sum(slots))

    async def start_profile(self, after_tokens: int) -> None:
        """Of the first rank, once it has made this many more tokens."""
        await self._ask("start_profile", after_tokens)

    async def finish_profile(self, trace: Path) -> Profile | None:
        return (await self._ask("finish_profile", trace))[0]

    async def watch(self) -> None:
        """Waits for as long as the engine works, then raises the reason that it does not."""
        await self._failed.wait()
        assert self.error
        raise self.error

    @property
    def unfinished(self) -> int:
        """Prompts that run, or wait for room."""
        return len(self._running)

    @property
    def _processes(self) -> list[Process]:
        return [rank.process for rank in self._ranks]

    def _start_ranks(self, private: Path) -> None:
        config, shared = self.config, self.config.shared_folder or private

        def add(connection: socket.socket, process: Process) -> None:
            start = Start(self._load, config, process.index, shared / "rendezvous")
            self._ranks.append(RankProcess(start, connection, process))

        for index in range(config.ranks_per_node):
            ours, theirs = socket.socketpair()
            with theirs:
                add(ours, LocalProcess(index, theirs, private))
        if config.nodes > 1:
            for index, connection in sorted(await_ranks(config, shared).items()):
                add(connection, RemoteProcess(index, shared))

    async def _start(self) -> None:
        for rank in self._ranks:
            await rank.connect()
            self._fail_with(rank.listen(self._receive))
        self._fail_with(watchdog.watch(self._processes, lambda: self._stall_seconds))
        self.tokenizer = await asyncio.to_thread(load_tokenizer, self.config.model)
        infos: list[RankInfo] = await self._gather()
        smallest = min(infos, key=lambda info: info.max_length)
        self.info = replace(smallest, weights_seconds=max(info.weights_seconds for info in infos))
        self._stall_seconds = self.config.stall_seconds

    def _stop(self, exception: type[BaseException] | None, *_: object) -> None:
        grace = 0 if exception or self.error else EXIT_SECONDS
        for listener in self._listeners:
            listener.cancel()
        self._fail(EngineError("the engine has stopped"), grace)

    def _fail_with(self, listener: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                if not self.error and not isinstance(error, InputError):
                    error.add_note(stacks_of(self._processes))
                self._fail(error, grace=0)

        self._listeners.append(asyncio.create_task(listener))
        self._listeners[-1].add_done_callback(ended)

    def _fail(self, error: Exception, grace: float) -> None:
        self.error = self.error or error
        self._failed.set()
        for running in self._running.values():
            running.stream.fail(self.error)
        self._running.clear()
        for replies in self._replies:
            replies.put_nowait(None)
        for rank in self._ranks:
            rank.hang_up()
        stop_all(self._processes, grace)

    async def _ask(self, method: str, *arguments: object) -> list[Any]:
        for rank in self._ranks:
            rank.orders.questions.append(methodcaller(method, *arguments))
        self._send_soon()
        return await self._gather()

    async def _gather(self) -> list[Any]:
        """Each rank's next message that is neither tokens nor progress."""
        replies = [await queue.get() for queue in self._replies if not self.error]
        if self.error:
            raise self.error
        return replies

    def _receive(self, rank: int, message: Any) -> None:
        if isinstance(message, list):
            for token in message:
                self._deliver(*token)
        elif isinstance(message, Round):
            self._keep(message)
        elif isinstance(message, Loading):
            self._loaded[rank] = message.done
            self._progress(min(self._loaded), message.total)
        else:
            self._replies[rank].put_nowait(message)

    def _keep(self, latest: Round) -> None:
        """A long run's rounds are merged in pairs, since dropping any would falsify the totals."""
        if len(self.rounds) == MOST_ROUNDS:
            self.rounds = deque(
                Round(b.step, (a.balance + b.balance) / 2, a.slots_moved + b.slots_moved)
                for a, b in itertools.batched(self.rounds, 2)
            )
        self.rounds.append(latest)

    def _deliver(
        self, request: int, token: int, finish: Finish | None, scores: tuple[Score, ...]
    ) -> None:
        if (running := self._running.get(request)) is None:
            return  # aborted while the rank was a step ahead
        text = "" if finish == "stop" else running.text.push(token)
        if finish or running.text.stopped:
            text += running.text.flush()
            self._retire(request, abort=finish is None)
            finish = "stop" if running.text.stopped else finish
        running.stream.put(Delta(running.query, token, text, finish, scores))
        self.generated_tokens += 1

    def _request(self, queries: Sequence[Query], position: int) -> Request:
        query, vocab_size = queries[position], self.config.model.architecture.vocab_size
        try:
            prompt = query.prompt_ids(self.tokenizer, vocab_size, self.info.max_length)
        except InputError as error:
            which = f"prompt {position + 1} of {len(queries)}: " if len(queries) > 1 else ""
            raise InputError(f"{which}{error}") from None
        return Request(next(self._ids), prompt, query.rank_sampling(self.tokenizer, vocab_size))

    def _retire(self, request: int, abort: bool) -> None:
        if running := self._running.pop(request, None):
            self._requests_on[running.rank] -= 1
            if abort:
                self._ranks[running.rank].orders.abort.append(request)
                self._send_soon()

    def _send_soon(self) -> None:
        """Whatever is ordered in one turn of the loop reaches each rank as one message."""
        if not self._send_scheduled:
            self._send_scheduled = True
            self._runner.get_loop().call_soon(self._send)

    def _send(self) -> None:
        self._send_scheduled = False
        send_orders(self._ranks)
