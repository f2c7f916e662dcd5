import functools
import itertools
import logging
import random
import signal
import sys
import textwrap
import threading
import types

import numpy as np
import pytest
import torch
from torchvision import transforms
from torchvision.transforms import v2

from loader_client import RemoteDataset
from loader_protocol.report import LOADER, Profile
from loader_server.intercept.patching import divert
from loader_server.intercept.session import sped_up
from loader_server.server.profiles import ProfileTotals
from loader_server.workers import profiler
from loader_server.workers.messages import MAX_NAMES
from loader_server.workers.profiler import profiling
from tests.kit import one_dataset, picture

pytestmark = pytest.mark.skipif(sys.gettrace() is not None, reason="a debugger or coverage is tracing")
clock = [0.0]


@pytest.fixture
def fake_clock(monkeypatch):
    clocks = types.SimpleNamespace(perf_counter=lambda: clock[0], process_time=lambda: clock[0])
    monkeypatch.setattr(profiler, "time", clocks)
    return clocks


def my_augment(image):
    clock[0] += 4
    return [image for _ in range(1)][0]  # noqa: RUF015


def failing():
    clock[0] += 16
    raise KeyError


class Noise:
    def __call__(self, image):
        clock[0] += 2
        return image


class MyDataset:
    transform = transforms.Compose([my_augment, Noise(), v2.ColorJitter(0.4), transforms.ToTensor()])

    def __getitem__(self, index):
        image = self.transform(picture(8, 8))
        with pytest.raises(KeyError):
            failing()
        clock[0] += 1
        return image


def test_time_goes_to_the_innermost_function_or_transform(fake_clock):
    with profiling(True) as profile:
        torch.utils.data.Subset(MyDataset(), [0])[0]
        clock[0] += 8
    spent = {name: seconds for name, seconds in profile.seconds.items() if seconds}
    assert spent == {"failing": 16, LOADER: 8, "my_augment": 4, "Noise": 2, "MyDataset.__getitem__": 1}
    assert {"ColorJitter", "ToTensor", "Compose", "Subset.__getitem__"} < profile.seconds.keys()
    assert [name for name in profile.seconds if name.startswith(("_", "<", "Image"))] == []


@pytest.mark.parametrize(("waits", "seconds"), [(itertools.count(), 4), (itertools.repeat(0), 0)])
def test_a_pause_counts_only_if_the_function_chose_to_wait(fake_clock, monkeypatch, waits, seconds):
    fake_clock.process_time = lambda: 0.0
    monkeypatch.setattr(profiler, "_count_waits", waits.__next__)
    with profiling(True) as profile:
        my_augment(None)
    assert profile.seconds["my_augment"] == seconds


def test_a_function_with_a_stand_in_keeps_its_name(fake_clock):
    class Blur:
        def __call__(self): ...

    divert(
        Blur.__call__,
        functools.partial(lambda time, original, self: clock.__setitem__(0, time), clock[0] + 2),
    )
    with profiling(True) as profile:
        Blur()()
    assert profile.seconds == {"Blur": 2, LOADER: 0}


def test_a_class_that_cannot_be_named_still_runs():
    class Unhashable(type):
        __hash__ = None

    with profiling(True) as profile:
        assert Unhashable("Odd", (), {"forward": Noise.__call__})().forward(5) == 5
    assert profile.seconds.keys() == {LOADER}


def test_tracing_changes_no_draw_and_leaves_nothing_behind():
    def outcome(traced):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with profiling(traced):
            image = MyDataset()[0]
            state = (
                signal.getitimer(signal.ITIMER_PROF),
                signal.getsignal(signal.SIGPROF),
                threading.active_count(),
            )
        return image.tolist(), random.random(), np.random.rand(), torch.rand(1).item(), state, sys.gettrace()

    assert outcome(True) == outcome(False)


def test_a_debugger_keeps_its_trace_function_and_calls_are_still_counted():
    sys.settrace(debugger := lambda *event: None)
    try:
        with profiling(True) as profile:
            sped_up["Image.open"] += 3
        assert sys.gettrace() is debugger and profile == Profile({"Image.open": 3})
    finally:
        sys.settrace(None)


def test_endless_names_make_a_small_report():
    totals = ProfileTotals("train", 1)
    for chunk in range(10):
        with profiling(True) as profile:
            for number in range(40):
                type(f"T{chunk}_{number}" + "x" * 500, (), {"__call__": Noise.__call__})()(None)
        assert len(profile.seconds) == MAX_NAMES
        totals.add(profile, 1, 1.0)
    seconds = totals.report().seconds
    assert len(seconds) <= 2 * MAX_NAMES + 1 and max(map(len, seconds)) <= 80
    assert sum(seconds.values()) == pytest.approx(10)


def test_few_chunks_are_traced_and_the_rest_follow_the_latest(caplog, monkeypatch):
    monkeypatch.setattr("loader_server.server.profiles.log", logging.getLogger("profiles"))
    caplog.set_level(logging.INFO, "profiles")
    totals, traced, reports = ProfileTotals("train", 10**6), 0, []
    for costly, _ in itertools.product(("(decoding)", "mine"), range(5000)):
        wanted = totals.wants_trace()
        traced += wanted
        totals.add(Profile({"Image.open": 8}, {costly: 0.01} if wanted else {}), 8, 1.0)
        reports.append(totals.report())
    assert traced < 100 and reports[-1].sped_up == {"Image.open": 80_000}
    assert reports[-1].seconds["mine"] - reports[-101].seconds["mine"] == pytest.approx(100)
    assert caplog.messages == ["train: Sped up Image.open. The time goes to (decoding) 100%."]


def test_stats_and_the_report_name_the_users_function(serve, tmp_path):
    module = """
        import time

        def my_augment():
            time.sleep(0.01)

        class Slow:
            def __len__(self):
                return 24

            def __getitem__(self, index):
                my_augment()
                return index
    """
    (tmp_path / "slow_data.py").write_text(textwrap.dedent(module))
    sys.path.insert(0, str(tmp_path))
    server = serve(one_dataset({"source": {"type": "python", "factory": "slow_data:Slow"}}))
    with RemoteDataset(server.address, batch_size=4) as data:
        assert len(list(data)) == 6
    stats = data.stats()
    assert all(isinstance(value, int | float) for value in stats.values())
    assert stats["worker_seconds/my_augment"] > stats["worker_seconds/Slow.__getitem__"]
    assert server.status()["profiles"]["train"]["seconds"]["my_augment"] >= stats["worker_seconds/my_augment"]
