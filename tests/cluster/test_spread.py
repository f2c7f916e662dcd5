import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from loader_client.receive.spread import LatencyTracker, owners

INDICES = np.arange(20_000)
server_sets = st.dictionaries(
    st.integers(1, 250).map("tcp://node{}:5555".format), st.integers(1, 64), min_size=2, max_size=8
)


def named(weights, indices=INDICES):
    return np.array(list(weights))[owners(indices, weights)]


@given(server_sets)
def test_shares_follow_the_weights(weights):
    shares = np.bincount(owners(INDICES, weights), minlength=len(weights)) / len(INDICES)
    assert np.allclose(shares, np.array([*weights.values()]) / sum(weights.values()), atol=0.02)


@given(server_sets, st.data())
def test_only_the_share_of_a_server_that_comes_or_goes_moves(weights, data):
    lost = data.draw(st.sampled_from(list(weights)))
    before, after = named(weights), named({a: w for a, w in weights.items() if a != lost})
    assert ((before != after) == (before == lost)).all()


@given(server_sets, st.lists(st.integers(0, len(INDICES) - 1), min_size=1))
def test_an_owner_depends_on_neither_the_batch_nor_the_order_of_the_list(weights, batch):
    assert (named(dict(reversed(weights.items())), np.array(batch)) == named(weights)[batch]).all()


def test_a_server_lags_only_when_far_behind_another():
    tracker = LatencyTracker()
    assert not tracker.lags(100, ["b"])
    tracker.answered("b", 0.01)
    assert not tracker.lags(1.5, ["b"]) and tracker.lags(2.5, ["b"])
    tracker.answered("c", 5)
    assert not tracker.lags(30, ["c"]) and tracker.lags(50, ["c"])


def test_a_server_that_keeps_lagging_is_left_out_for_longer_and_then_forgiven():
    tracker, now, backoffs = LatencyTracker(), 0, []
    for pause in [0, 0, 0, 0, 0, 0, 100]:
        now = start = now + pause
        tracker.back_off("a", now)
        assert tracker.usable(["a"], now) == ["a"]
        while "a" not in tracker.usable(["a", "b"], now):
            now += 1
        backoffs.append(now - start)
    assert backoffs == [4, 8, 16, 32, 64, 64, 4]
