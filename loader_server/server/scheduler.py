"""Decides what is computed next and when a request is answered. It does no I/O and reads no clock.

Its public methods are events, and `instructions` gives what must then be done.

- A request is planned from its first key to its last. A key that some chunk already holds, finished or not,
  is attached; others are cut into a new chunk only when a worker is free. So equal requests merge, and a
  request that is cancelled has queued nothing.
- A chunk that must decode also holds the other ranks' copies of repeated samples.
- The client that has had the least worker time, failed work included, goes next. Speculative requests go last.
- A client is planned for only while it has credit, or has nothing else on the way. So it holds at most its
  allowance and one batch.
- `pass_count` rises whenever a client starts an epoch. A chunk from before that serves the client only once a
  worker has found its files unchanged.
- When a worker is lost, the requests that waited for it are planned again from their start.
"""

import bisect
import math
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from loader_protocol.messages import MAX_BUCKETS, Batch, Refusal, RefusalCode, Request
from loader_protocol.samples import Run
from loader_server.server.chunking import next_chunk
from loader_server.server.state import Chunk, Client, Cost, Group, Job, Span
from loader_server.server.window import Window
from loader_server.workers.messages import INDEX_BITS, INDEX_MASK, Done


class Compute(NamedTuple):
    """Answered by `finish` or `lose`."""

    chunk: Chunk


class Verify(NamedTuple):
    """Check finished chunks against their files, for this client. Each is answered by `verified`."""

    client: Client
    chunks: list[Chunk]
    pass_count: int


class Reply(NamedTuple):
    """Answered by `sent`, once the message has left the process."""

    job: Job
    message: Batch | Refusal


class Free(NamedTuple):
    """Nothing will read the chunk's samples again."""

    chunk: Chunk


class Scheduler:
    def __init__(self, window_bytes: int, workers: int, max_batch_bytes: int) -> None:
        self._instructions: deque[Compute | Reply | Free] = deque()
        self.window = Window(window_bytes, lambda chunk: self._instructions.append(Free(chunk)))
        self._pass_count = 0
        self._unverified: list[Chunk] = []
        self._workers = workers
        self._max_batch_bytes = max_batch_bytes
        self._groups: dict[tuple[str, int, str], Group] = {}
        self._costs: dict[tuple[str, str], Cost] = {}
        self._asking: dict[Client, None] = {}
        self._clock = 0.0

    def request(self, client: Client, request: Request, keys: list[int], params: str = "") -> None:
        epoch, key, was_speculative = client.latest
        if request.epoch != epoch or keys[0] <= key or (was_speculative and not request.guess):
            self._pass_count += 1
            client.pass_count = self._pass_count
        client.latest = request.epoch, keys[0], request.guess
        client.waited = request.waited if 0 <= request.waited < math.inf else 0.0
        group = self._group(client, request, params)
        job = Job(
            client, request.id, group, request.epoch, keys, request.guess, request.order, client.pass_count
        )
        job.fetch, job.repeats = request.fetch, request.repeats
        if request.repeats > 1:
            client.share = (keys[0] >> INDEX_BITS) % request.stride, request.stride
        client.jobs[job.id] = job
        client.unplanned.append(job)
        client.depth = max(client.depth, len(client.jobs))
        client.spent = max(client.spent, self._clock)  # Time spent idle earns no head start.
        self._asking[client] = None
        self._move_cursor(client)

    def confirm(self, client: Client, number: int) -> None:
        if job := client.jobs.get(number):
            job.speculative = False

    def cancel(self, client: Client, number: int) -> None:
        if job := client.jobs.get(number):
            self._retire(job)
            self._release(job)

    def leave(self, client: Client) -> None:
        for number in list(client.jobs):
            self.cancel(client, number)
        self._asking.pop(client, None)
        for group in list(client.groups):
            self._quit(client, group)

    def resize_window(self, limit: int) -> None:
        self.window.resize(limit)

    def instructions(self, room: Callable[[Job], int]) -> Iterator[Compute | Verify | Reply | Free]:
        """`room` says how many workers are free for a job, once the instructions so far have been followed."""
        more = True
        while more:
            more = self._plan(room)
            while self._instructions:
                yield self._instructions.popleft()
        by_client: dict[Client, list[Chunk]] = {}
        for chunk in self._unverified:
            by_client.setdefault(chunk.waiters[0].client if chunk.waiters else chunk.payer, []).append(chunk)
        self._unverified.clear()
        for client, chunks in by_client.items():
            yield Verify(client, chunks, self._pass_count)

    def finish(self, chunk: Chunk, done: Done, runs: list[Run], errors: dict[int, str]) -> None:
        underpaid = done.size - chunk.size
        chunk.runs, chunk.errors = runs, errors
        chunk.size, chunk.cached, chunk.basis = done.size, done.cached, done.basis
        chunk.starts = list(accumulate((run.count for run in runs[:-1]), initial=0))
        chunk.payer.spent += done.seconds - chunk.paid
        bad = [chunk.keys[row] & INDEX_MASK for row, run in zip(chunk.starts, runs, strict=True) if run.bad]
        good = len(chunk.keys) - len(bad)
        chunk.group.cost.learn(done.seconds / len(chunk.keys), math.ceil(done.size / good) if good else None)
        chunk.group.cost.decodes = done.misses > done.disk_hits
        for key in chunk.keys if chunk.group.faults else ():
            chunk.group.faults.pop((chunk.epoch, key), None)
        if bad:
            for client in chunk.group.members:
                client.unreported_bad.update(bad)
        if errors:  # The file may be mended before it is next asked for.
            self.window.unlist(chunk)
        for job in chunk.waiters:
            job.charge(underpaid)
        self.window.pin(chunk)
        self._serve_waiters(chunk)
        self.window.unpin(chunk)

    def lose(self, chunk: Chunk, fault: str, seconds: float) -> None:
        chunk.payer.spent += seconds - chunk.paid
        faults = chunk.group.faults
        for key in chunk.keys if fault else ():
            count, _ = faults.get((chunk.epoch, key), (0, ""))
            faults[chunk.epoch, key] = count + 1, fault
        self._plan_again(chunk)
        self.window.drop(chunk)

    def verified(self, chunk: Chunk, pass_count: int, current: bool) -> None:
        chunk.verifying = False
        if current and not chunk.errors:
            chunk.pass_count = pass_count
            self._serve_waiters(chunk)
        else:
            chunk.outdated = True
            self.window.unlist(chunk)
            self._plan_again(chunk)
        self.window.unpin(chunk)

    def sent(self, reply: Reply) -> None:
        reply.job.client.unsent -= 1
        self._release(reply.job)

    def _plan(self, room: Callable[[Job], int]) -> bool:
        """Attach all that can be, and cut the next chunk. False if there is none to cut."""
        wanting = [job for client in list(self._asking) if (job := self._advance(client))]
        for job in sorted(wanting, key=lambda job: (job.speculative, job.client.spent)):
            if free := room(job):
                self._cut(job, next_chunk(job, self._workers, free))
                return True
        return False

    def _serve_waiters(self, chunk: Chunk) -> None:
        for job in [job for job in chunk.waiters if job.pass_count <= chunk.pass_count]:
            chunk.waiters.remove(job)
            job.unfinished -= 1
            self._conclude(job, chunk)
        self._verify_if_awaited(chunk)

    def _verify_if_awaited(self, chunk: Chunk) -> None:
        if chunk.waiters and not chunk.verifying:
            self.window.pin(chunk)
            chunk.verifying = True
            self._unverified.append(chunk)

    def _plan_again(self, chunk: Chunk) -> None:
        for job in list(chunk.waiters):
            self._release(job)
            job.client.unplanned = [j for j in job.client.jobs.values() if j.planned < len(j.keys)]
            self._asking[job.client] = None

    def _group(self, client: Client, request: Request, params: str) -> Group:
        identity = client.summary.identity
        group = None if request.field else self._groups.get((identity, request.seed, params))
        if group is None:
            cost = Cost() if params else self._costs.setdefault((identity, request.field), Cost())
            group = Group(client.summary, request.field, request.seed, params, cost)
        if not request.field:
            self._groups[identity, request.seed, params] = group
            group.members.add(client)
            client.groups.pop(group, None)
            client.groups[group] = None
            oldest = next(iter(client.groups))
            if len(client.groups) > MAX_BUCKETS or oldest.seed != request.seed:
                self._quit(client, oldest)
        return group

    def _quit(self, client: Client, group: Group) -> None:
        del client.groups[group]
        group.members.remove(client)
        if not group.members:
            del self._groups[group.summary.identity, group.seed, group.params]
            self.window.forget(group)

    def _advance(self, client: Client) -> Job | None:
        """Attach existing chunks to the client's jobs, and give the job that needs a new one."""
        while client.unplanned:
            job = min(client.unplanned, key=lambda job: job.speculative)
            if client.held >= client.allowance:
                if client.unsent or len(client.jobs) > len(client.unplanned):
                    return None
                for overtaken in client.unplanned if client.held > job.size else ():
                    if overtaken is not job:
                        self._release(overtaken)
            chunk = job.group.tables.get(job.epoch, {}).get(job.keys[job.planned])
            if max(job.size, job.group.cost.certain_size * len(job.keys)) > self._max_batch_bytes:
                limit = f"{self._max_batch_bytes / 1e9:.1f} GB"
                self._refuse(job, "invalid", f"{client.dataset}: a batch may hold {limit}. Lower batch_size.")
            elif chunk:
                self._attach(job, chunk)
            else:
                return job
        del self._asking[client]
        return None

    def _cut(self, job: Job, keys: list[int]) -> None:
        group = job.group
        size, seconds = group.cost.size * len(keys), group.cost.seconds * len(keys)
        chunk = Chunk(
            group,
            job.epoch,
            keys,
            size,
            job.pass_count,
            job.client,
            seconds,
            self._pass_count,
            job.order,
            job.fetch,
        )
        group.tables.setdefault(job.epoch, {}).update(dict.fromkeys(keys, chunk))
        if not job.speculative:
            self._clock = job.client.spent
        job.client.spent += seconds
        self._attach(job, chunk)
        self._instructions.append(Compute(chunk))

    def _attach(self, job: Job, chunk: Chunk) -> None:
        start = bisect.bisect_left(chunk.keys, job.keys[job.planned])
        ours = job.keys[job.planned : job.planned + len(chunk.keys) - start]
        theirs = chunk.keys[start : start + len(ours)]
        count = len(ours)
        if ours != theirs:
            count = next(row for row in range(count) if ours[row] != theirs[row])
        if chunk not in job.chunks:
            self.window.pin(chunk)
            job.chunks[chunk] = None
            job.charge(chunk.size)
            if chunk.runs is None or chunk.pass_count < job.pass_count:
                chunk.waiters.append(job)
                job.unfinished += 1
        job.spans.append(Span(chunk, start, start + count))
        job.planned += count
        if job.planned == len(job.keys):
            job.client.unplanned.remove(job)
        if job not in chunk.waiters:
            self._conclude(job, chunk)
        elif chunk.runs is not None:
            self._verify_if_awaited(chunk)

    def _conclude(self, job: Job, chunk: Chunk) -> None:
        """Answer the job if this finished chunk fails or completes it."""
        for row, message in chunk.errors.items():
            if any(span.chunk is chunk and span.start <= row < span.stop for span in job.spans):
                self._refuse(job, "sample", message)
                return
        if job.planned == len(job.keys) and not job.unfinished:
            shared = sum(span.stop - span.start for span in job.spans if span.chunk.owner != job.pass_count)
            if not job.group.field_name:
                job.client.delivered += job.fetch.samples if job.fetch else len(job.keys)
                job.client.shared += shared
            runs = [run for span in job.spans for run in _runs(span)]
            news = b""
            if job.client.unreported_bad and any(run.bad for run in runs):
                news = array("q", sorted(job.client.unreported_bad)).tobytes()
                job.client.unreported_bad.clear()
            self._reply(job, Batch(job.id, runs, shared, news))

    def _refuse(self, job: Job, code: RefusalCode, message: str) -> None:
        self._release(job)
        self._reply(job, Refusal(code, message, job.id))

    def _reply(self, job: Job, message: Batch | Refusal) -> None:
        self._retire(job)
        job.client.unsent += 1
        self._instructions.append(Reply(job, message))

    def _retire(self, job: Job) -> None:
        client = job.client
        del client.jobs[job.id]
        if job in client.unplanned:
            client.unplanned.remove(job)
        if job.group in client.groups:
            client.cursor = job.group.offset(job.epoch, job.keys[-1]) + 1
            self._move_cursor(client)

    def _release(self, job: Job) -> None:
        job.charge(-job.size)
        chunks, job.chunks = job.chunks, {}
        job.spans, job.planned, job.unfinished = [], 0, 0
        for chunk in chunks:
            if job in chunk.waiters:
                chunk.waiters.remove(job)
            self.window.unpin(chunk)

    @staticmethod
    def _move_cursor(client: Client) -> None:
        if job := next((job for job in client.jobs.values() if job.group in client.groups), None):
            client.cursor = job.group.offset(job.epoch, job.keys[0])


def _runs(span: Span) -> list[Run]:
    chunk, start, stop = span
    assert chunk.runs
    numbers = range(bisect.bisect_right(chunk.starts, start) - 1, bisect.bisect_left(chunk.starts, stop))
    pairs = ((chunk.runs[number], chunk.starts[number]) for number in numbers)
    return [run.cut(max(0, start - first), min(run.count, stop - first)) for run, first in pairs]
