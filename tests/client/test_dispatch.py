"""The dispatcher on its own: events go in, messages come out, and the test owns the clock."""

import random

import numpy as np
import pytest

from loader_client import LoaderError, SampleError
from loader_client.order import EpochOrder
from loader_client.receive.dispatch import Dispatcher
from loader_client.receive.pending import PendingBatch
from loader_client.receive.spread import Lane
from loader_protocol.messages import Batch, Cancel, Confirm, DatasetInfo, Refusal, Request
from loader_protocol.samples import Run

SIZE = 100
ORDER = EpochOrder(3, 0, np.arange(SIZE)[::-1])


def lane(address, max_bad=1.0):
    return Lane(address, DatasetInfo("train", SIZE, "f", "c", "r", "l", max_bad=max_bad), weight=1)


class Recorded(PendingBatch):
    """A batch whose samples are their own indices, and that keeps each result that it is given."""

    def __init__(self, start=0, size=16, speculative=False):
        def assemble(runs, indices):
            return [index for run in runs for index in run.values[0]]

        super().__init__(ORDER, np.arange(start, start + size), assemble, speculative=speculative)
        self.results = []

    def complete(self, result):
        self.results.append(result)
        super().complete(result)


def asked(request):
    return np.frombuffer(request.indices, "<i8").tolist()


def answer(request, bad=()):
    indices = asked(request)
    if not set(bad) & set(indices):
        return Batch(request.id, [Run(len(indices), values=[indices])])
    return Batch(
        request.id, [Run(1, bad=f"{i} is bad.") if i in bad else Run(1, values=[[i]]) for i in indices]
    )


def started(lanes, **options):
    dispatcher, batch = Dispatcher(), Recorded(**options)
    dispatcher.submit(batch)
    return dispatcher, batch, dict(dispatcher.tick(lanes, 0))


def test_nothing_is_sent_until_a_server_is_up():
    dispatcher, batch, sent = started([])
    assert not sent
    [(_, request)] = dispatcher.tick([lane("a")], 1)
    assert (request.seed, request.epoch, asked(request)) == (3, 0, list(range(99, 83, -1)))
    dispatcher.answered(answer(request), 2)
    assert batch.results == [asked(request)]


@pytest.mark.parametrize("reconnects", [False, True])
def test_what_a_lost_server_owed_is_asked_for_again(reconnects):
    a, b = lane("a"), lane("b")
    dispatcher, batch, sent = started([a, b])
    dispatcher.answered(answer(sent[b]), 0.1)
    lanes = [lane("a"), b] if reconnects else [b]
    [(to, request)] = dispatcher.tick(lanes, 0.2)
    assert to is lanes[0] and asked(request) == asked(sent[a])
    dispatcher.answered(answer(sent[a]), 0.3)
    assert not batch.results
    dispatcher.answered(answer(request), 0.4)
    assert batch.results == [list(range(99, 83, -1))]


def test_a_lagging_server_is_left_out_for_a_while():
    a, b = lanes = [lane("a"), lane("b")]
    dispatcher, _, sent = started(lanes)
    dispatcher.answered(answer(sent[b]), 0.1)
    assert dispatcher.tick(lanes, 1.9) == []
    cancel, (to, request) = dispatcher.tick(lanes, 2.1)
    assert cancel == (a, Cancel(sent[a].id)) and to is b and asked(request) == asked(sent[a])
    dispatcher.answered(answer(request), 2.2)
    for now, used in [(6, {b}), (6.2, {a, b})]:
        dispatcher.submit(Recorded())
        assert {to for to, _ in dispatcher.tick(lanes, now)} == used


def test_a_speculative_request_lags_only_from_when_it_is_confirmed():
    a, b = lanes = [lane("a"), lane("b")]
    dispatcher, batch, sent = started(lanes, speculative=True)
    assert sent[a].guess
    dispatcher.submit(Recorded(16))
    for _, request in [(b, sent[b]), *dispatcher.tick(lanes, 0)]:
        dispatcher.answered(answer(request), 0.1)
    assert dispatcher.tick(lanes, 50) == []
    dispatcher.confirm(batch, 50)
    assert dispatcher.tick(lanes, 51) == [(a, Confirm(sent[a].id))]
    _, (to, request) = dispatcher.tick(lanes, 53)
    assert to is b and not request.guess


def test_a_cancelled_batch_is_withdrawn_and_ignores_late_answers():
    lanes = [lane("a"), lane("b")]
    dispatcher, batch, sent = started(lanes)
    dispatcher.submit(unsent := Recorded(16))
    dispatcher.cancel(batch)
    dispatcher.cancel(unsent)
    assert dispatcher.tick(lanes, 1) == [(to, Cancel(request.id)) for to, request in sent.items()]
    for request in sent.values():
        dispatcher.answered(answer(request), 2)
    assert not batch.results


@pytest.mark.parametrize("bad_on_both", [False, True])
def test_a_sample_is_replaced_only_if_a_second_server_fails_too(bad_on_both, caplog):
    a, b = lanes = [lane("a"), lane("b")]
    dispatcher, batch, sent = started(lanes)
    bad = asked(sent[a])[:1]
    dispatcher.answered(answer(sent[b]), 0)
    dispatcher.answered(answer(sent[a], bad), 0)
    [(to, retry)] = dispatcher.tick(lanes, 0)
    assert to is b and asked(retry) == bad
    dispatcher.answered(answer(retry, bad if bad_on_both else []), 0)
    for _, replacement in dispatcher.tick(lanes, 0):
        assert replacement.positions == retry.positions
        dispatcher.answered(answer(replacement), 0)
    [samples] = batch.results
    assert (bad[0] in samples) != bad_on_both
    assert ("takes its place" if bad_on_both else "at a fails where another does not") in caplog.text


@pytest.mark.parametrize(
    ("code", "error", "retries"), [("sample", SampleError, 1), ("invalid", LoaderError, 0)]
)
def test_a_refusal_fails_the_batch_and_withdraws_the_rest(code, error, retries):
    a, b = lanes = [lane("a"), lane("b")]
    dispatcher, batch, sent = started(lanes)
    request = sent[a]
    for _ in range(retries):
        dispatcher.refused(request.id, Refusal(code, "No."))
        [(to, request)] = dispatcher.tick(lanes, 0)
        assert to is b
    dispatcher.refused(request.id, Refusal(code, "No."))
    assert [type(result) for result in batch.results] == [error]
    assert dispatcher.tick(lanes, 0) == [(b, Cancel(sent[b].id))]


@pytest.mark.parametrize(
    ("max_bad", "bad", "message"),
    [(0.02, [99, 98, 97], "3 bad samples of 100"), (1, range(SIZE), "No good sample")],
)
def test_replacing_has_limits(max_bad, bad, message):
    lanes = [lane("a", max_bad)]
    dispatcher, batch, sent = started(lanes)
    while sent:
        dispatcher.answered(answer(sent[lanes[0]], bad), 0)
        sent = dict(dispatcher.tick(lanes, 0))
    [error] = batch.results
    assert isinstance(error, SampleError) and message in str(error)


def test_an_answer_of_the_wrong_size_is_an_error_of_the_server():
    dispatcher, batch, sent = started([a := lane("a")])
    with pytest.raises(LoaderError, match="at a sent the wrong number"):
        dispatcher.answered(Batch(sent[a].id, [Run(1, values=[[0]])]), 0)
    assert not batch.results


@pytest.mark.parametrize("seed", range(30))
def test_every_batch_is_completed_exactly_once_whatever_happens(seed):
    rng, dispatcher, now = random.Random(seed), Dispatcher(), 0
    bad = rng.sample(range(SIZE), 10)
    lanes, batches, cancelled, unanswered = [lane("a"), lane("b")], [], set(), []

    def tick():
        for to, message in dispatcher.tick(lanes, now):
            assert to in lanes
            if isinstance(message, Request):  # Cancelled and lost requests may still be answered.
                unanswered.append((to, message))

    for _ in range(200):
        now += rng.choice([0.01, 0.01, 0.01, 3])
        event = rng.choices(
            ["submit", "answer", "refuse", "lose", "join", "confirm", "cancel"], [4, 12, *[1] * 5]
        )
        waiting = [batch for batch in batches if not batch.results and batch not in cancelled]
        match event[0]:
            case "submit":
                batches.append(Recorded(rng.randrange(SIZE), rng.randint(1, 12), rng.random() < 0.3))
                dispatcher.submit(batches[-1])
            case "answer" if unanswered:
                dispatcher.answered(answer(unanswered.pop(rng.randrange(len(unanswered)))[1], bad), now)
            case "refuse" if unanswered:
                dispatcher.refused(unanswered.pop()[1].id, Refusal("sample", "Refused."))
            case "lose" if lanes:
                lanes.remove(rng.choice(lanes))
            case "join":
                lanes.append(lane(rng.choice("abc")))
            case "confirm" if waiting:
                dispatcher.confirm(rng.choice(waiting), now)
            case "cancel" if waiting:
                cancelled.add(batch := rng.choice(waiting))
                dispatcher.cancel(batch)
        tick()
    lanes.append(lane("a"))
    tick()
    while unanswered:
        to, request = unanswered.pop()
        if to in lanes:
            dispatcher.answered(answer(request, bad), now)
        tick()

    for batch in batches:
        assert len(batch.results) == (0 if batch in cancelled else 1)
        for result in batch.results:
            if isinstance(result, SampleError):
                assert str(result) == "Refused."
            else:
                assert result == batch.indices.tolist() and not set(result) & set(bad)
                ordered = ORDER.at(batch.positions)
                assert all(got == index or index in bad for got, index in zip(result, ordered, strict=True))
