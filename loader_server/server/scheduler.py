"""Decides what is made next and when a request is answered. It does no I/O and reads no clock.

- A request is planned from its first key to its last. A key that some chunk already holds, finished or not,
  is attached; others are cut into a new chunk only when a worker is free. So equal requests merge, and a
  request that is cancelled has queued nothing.
- The client that has had the least worker time, failed work included, goes next. Guesses go last.
- A client is planned for only while it has credit, or has nothing else on the way. So it holds at most its
  allowance and one batch.
- `pass_count` rises whenever a client starts an epoch. A chunk from before that serves the client only once a
  worker has found its files unchanged.
- When a worker is lost, the requests that waited for it are planned again from their start.
"""

import bisect
from array import array
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from loader_protocol.messages import Batch, Refusal, RefusalCode, Request
from loader_protocol.samples import Run
from loader_server.pipeline.results import DatasetSummary
from loader_server.server.chunking import next_keys
from loader_server.server.state import Chunk, Client, Cost, Group, Job, Span
from loader_server.server.window import Window
from loader_server.workers.messages import INDEX_MASK


class Reply(NamedTuple):
    job: Job
    message: Batch | Refusal


class Scheduler:
    def __init__(self, window: Window, workers: int, max_batch_bytes: int) -> None:
        self.replies: list[Reply] = []
        """For the caller to send, and to pass to `sent` once each has left the process."""
        self.pass_count = 0
        self._doubted: dict[Chunk, None] = {}
        """Finished chunks that wait to be checked against their files."""
        self._window = window
        self._workers = workers
        self._max_batch_bytes = max_batch_bytes
        self._groups: dict[tuple[str, int], Group] = {}
        self._costs: dict[tuple[str, str], Cost] = {}
        self._asking: dict[Client, None] = {}
        self._clock = 0.0

    def request(self, client: Client, summary: DatasetSummary, request: Request, keys: list[int]) -> None:
        epoch, key, was_guess = client.latest
        if request.epoch != epoch or keys[0] <= key or (was_guess and not request.guess):
            client.pass_count = self.pass_count = self.pass_count + 1
        client.latest = request.epoch, keys[0], request.guess
        group = self._group(client, summary, request)
        job = Job(
            client, request.id, group, request.epoch, keys, request.guess, request.order, client.pass_count
        )
        client.jobs[job.id] = job
        client.unplanned.append(job)
        client.depth = max(client.depth, len(client.jobs))
        client.spent = max(client.spent, self._clock)  # Time spent idle earns no head start.
        self._asking[client] = None
        self._move_cursor(client)

    def confirm(self, client: Client, number: int) -> None:
        if job := client.jobs.get(number):
            job.guess = False

    def cancel(self, client: Client, number: int) -> None:
        if job := client.jobs.get(number):
            self._retire(job)
            self._release(job)

    def leave(self, client: Client) -> None:
        for number in list(client.jobs):
            self.cancel(client, number)
        self._asking.pop(client, None)
        self._quit_group(client)

    def plan(self, room: Callable[[Job], int]) -> Chunk | None:
        """Attach all that can be, and cut the next chunk. `room` says how many workers are free for a job."""
        wanting = [job for client in list(self._asking) if (job := self._advance(client))]
        for job in sorted(wanting, key=lambda job: (job.guess, job.client.spent)):
            if free := room(job):
                return self._cut(job, next_keys(job, self._workers, free))
        return None

    def finish(
        self, chunk: Chunk, runs: list[Run], errors: dict[int, str], size: int, seconds: float
    ) -> None:
        underpaid = size - chunk.size
        chunk.runs, chunk.errors, chunk.size = runs, errors, size
        chunk.starts = list(accumulate((run.count for run in runs[:-1]), initial=0))
        chunk.payer.spent += seconds - chunk.paid
        for key in chunk.keys if chunk.group.strikes else ():
            chunk.group.strikes.pop((chunk.epoch, key), None)
        if bad := [
            chunk.keys[row] & INDEX_MASK for row, run in zip(chunk.starts, runs, strict=True) if run.bad
        ]:
            for client in chunk.group.members:
                client.bad_news.update(bad)
        if errors:  # The file may be mended before it is next asked for.
            self._window.unlist(chunk)
        for job in chunk.waiters:
            job.charge(underpaid)
        self._window.pin(chunk)
        self._serve_waiters(chunk)
        self._window.unpin(chunk)

    def lose(self, chunk: Chunk, fault: str, seconds: float) -> None:
        chunk.payer.spent += seconds - chunk.paid
        strikes = chunk.group.strikes
        for key in chunk.keys if fault else ():
            strikes[chunk.epoch, key] = (strikes.get((chunk.epoch, key), (0, ""))[0] + 1, fault)
        self._plan_again(chunk)
        self._window.drop(chunk)

    def take_doubted(self) -> list[Chunk]:
        """The chunks that a worker must now check against their files, and then pass to `rechecked`."""
        chunks, self._doubted = list(self._doubted), {}
        return chunks

    def rechecked(self, chunk: Chunk, pass_count: int, current: bool) -> None:
        chunk.rechecking = False
        if current:
            chunk.pass_count = pass_count
            self._serve_waiters(chunk)
        else:
            chunk.outdated = True
            self._window.unlist(chunk)
            self._plan_again(chunk)
        self._window.unpin(chunk)

    def sent(self, reply: Reply) -> None:
        reply.job.client.unsent -= 1
        self._release(reply.job)

    def _serve_waiters(self, chunk: Chunk) -> None:
        for job in [job for job in chunk.waiters if job.pass_count <= chunk.pass_count]:
            chunk.waiters.remove(job)
            job.unfinished -= 1
            self._conclude(job, chunk)
        self._doubt(chunk)

    def _doubt(self, chunk: Chunk) -> None:
        if chunk.waiters and not chunk.rechecking:
            self._window.pin(chunk)
            chunk.rechecking, self._doubted[chunk] = True, None

    def _plan_again(self, chunk: Chunk) -> None:
        for job in list(chunk.waiters):
            self._release(job)
            job.client.unplanned = [j for j in job.client.jobs.values() if j.planned < len(j.keys)]
            self._asking[job.client] = None

    def _group(self, client: Client, summary: DatasetSummary, request: Request) -> Group:
        name = summary.info.name
        group = None if request.field else self._groups.get((name, request.seed))
        if group is None:
            cost = self._costs.setdefault((name, request.field), Cost())
            group = Group(name, request.field, request.seed, summary.info.size, summary.min_chunk, cost)
        if not request.field and group is not client.group:
            self._quit_group(client)
            self._groups[name, request.seed] = client.group = group
            group.members.add(client)
        return group

    def _quit_group(self, client: Client) -> None:
        if group := client.group:
            client.group = None
            group.members.remove(client)
            if not group.members:
                del self._groups[group.dataset, group.seed]
                self._window.forget(group)

    def _advance(self, client: Client) -> Job | None:
        """Attach existing chunks to the client's jobs, and give the job that needs a new one."""
        while client.unplanned:
            job = min(client.unplanned, key=lambda job: job.guess)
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

    def _cut(self, job: Job, keys: list[int]) -> Chunk:
        group = job.group
        size, seconds = group.cost.size * len(keys), group.cost.seconds * len(keys)
        chunk = Chunk(
            group, job.epoch, keys, size, job.token, job.client, seconds, self.pass_count, job.order
        )
        group.tables.setdefault(job.epoch, {}).update(dict.fromkeys(keys, chunk))
        if not job.guess:
            self._clock = job.client.spent
        job.client.spent += seconds
        self._attach(job, chunk)
        return chunk

    def _attach(self, job: Job, chunk: Chunk) -> None:
        start = bisect.bisect_left(chunk.keys, job.keys[job.planned])
        ours = job.keys[job.planned : job.planned + len(chunk.keys) - start]
        theirs = chunk.keys[start : start + len(ours)]
        count = (
            len(ours) if ours == theirs else [a == b for a, b in zip(ours, theirs, strict=True)].index(False)
        )
        if chunk not in job.chunks:
            self._window.pin(chunk)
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
            self._doubt(chunk)

    def _conclude(self, job: Job, chunk: Chunk) -> None:
        """Answer the job if this finished chunk fails or completes it."""
        for row, message in chunk.errors.items():
            if any(span.chunk is chunk and span.start <= row < span.stop for span in job.spans):
                self._refuse(job, "sample", message)
                return
        if job.planned == len(job.keys) and not job.unfinished:
            shared = sum(span.stop - span.start for span in job.spans if span.chunk.owner is not job.token)
            if not job.group.field_name:
                job.client.delivered += len(job.keys)
                job.client.shared += shared
            runs, news = [run for span in job.spans for run in _runs(span)], b""
            if job.client.bad_news and any(run.bad for run in runs):
                news, job.client.bad_news = array("q", sorted(job.client.bad_news)).tobytes(), set()
            self._reply(job, Batch(job.id, runs, shared, news))

    def _refuse(self, job: Job, code: RefusalCode, message: str) -> None:
        self._release(job)
        self._reply(job, Refusal(code, message, job.id))

    def _reply(self, job: Job, message: Batch | Refusal) -> None:
        self._retire(job)
        job.client.unsent += 1
        self.replies.append(Reply(job, message))

    def _retire(self, job: Job) -> None:
        client = job.client
        del client.jobs[job.id]
        if job in client.unplanned:
            client.unplanned.remove(job)
        if job.group is client.group:
            client.cursor = job.group.moment(job.epoch, job.keys[-1]) + 1
            self._move_cursor(client)

    def _release(self, job: Job) -> None:
        job.charge(-job.size)
        chunks, job.chunks = job.chunks, {}
        job.spans, job.planned, job.unfinished = [], 0, 0
        for chunk in chunks:
            if job in chunk.waiters:
                chunk.waiters.remove(job)
            self._window.unpin(chunk)

    @staticmethod
    def _move_cursor(client: Client) -> None:
        if job := next((job for job in client.jobs.values() if job.group is client.group), None):
            client.cursor = job.group.moment(job.epoch, job.keys[0])


def _runs(span: Span) -> list[Run]:
    chunk, start, stop = span
    assert chunk.runs
    numbers = range(bisect.bisect_right(chunk.starts, start) - 1, bisect.bisect_left(chunk.starts, stop))
    pairs = ((chunk.runs[number], chunk.starts[number]) for number in numbers)
    return [run.cut(max(0, start - first), min(run.count, stop - first)) for run, first in pairs]
