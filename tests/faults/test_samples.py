"""Samples that raise, crash, hang, or cannot be read for a while."""

import contextlib

import pytest

import loader_server
from loader_client import LoaderTimeout, RemoteDataset, SampleError
from tests.kit import wait_until
from tests.server.peers import await_no_trainers

EVERYTHING = list(range(50))


@pytest.fixture(scope="module")
def moody(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    source = {"type": "python", "factory": "tests.faults.moody:Moody", "kwargs": {"folder": str(folder)}}
    datasets = {
        "raise": {"source": source},
        "replace": {"source": source, "on_error": "replace", "max_bad": 0.06},
    }
    with loader_server.start({"workers": 2, "sample_timeout": 1, "datasets": datasets}) as running:
        running.folder = folder
        yield running


@pytest.fixture
def inject(moody):
    await_no_trainers(moody)
    yield lambda index, faults: (moody.folder / str(index)).write_text(faults)
    for path in moody.folder.iterdir():
        path.unlink()


def read(server, name, indices=EVERYTHING, batch_size=10):
    """With a sampler nothing of the next epoch is prefetched, so each fault is injected in this one."""
    with RemoteDataset(server.address, name, batch_size=batch_size, sampler=indices, timeout=60) as data:
        data.set_epoch(0)
        return [index for batch in data for index in batch.tolist()], data.stats()["replaced"]


@pytest.mark.parametrize("faults", ["crash crash crash", "hang", "linger", "eio eio"])
def test_a_transient_fault_costs_only_time(moody, inject, faults):
    inject(17, faults)
    assert read(moody, "replace") == (EVERYTHING, 0)
    assert (moody.folder / "17").read_text() == ""
    wait_until(lambda: len(moody.status()["loaders"]) == 2)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("crash", "crashed its worker 4 times"),
        ("eio", "could not be read for .*Input/output error"),
    ],
)
def test_a_lasting_fault_is_named_and_never_replaced(moody, inject, fault, problem):
    inject(17, f"{fault} always")
    with pytest.raises(SampleError, match=f"^replace: sample 17 .*{problem}"):
        read(moody, "replace")
    assert read(moody, "replace", EVERYTHING[18:]) == (EVERYTHING[18:], 0)


@pytest.mark.parametrize(
    ("fault", "problem"), [("raise", r"moody\.py.*this sample is cursed"), ("exit", "SystemExit")]
)
def test_an_exception_arrives_with_its_traceback_and_costs_no_worker(moody, inject, fault, problem):
    restarts = moody.status()["restarts"]
    inject(3, f"{fault} always")
    with pytest.raises(SampleError, match=f"(?s)^raise: sample 3 raised.*{problem}.*on_error: replace"):
        read(moody, "raise")
    assert moody.status()["restarts"] == restarts


def test_a_sample_that_always_hangs_is_named(moody, inject):
    inject(17, "hang always")
    with pytest.raises(
        SampleError, match=r"^replace: sample 17 .*hung its worker 4 times.*raise sample_timeout"
    ):
        read(moody, "replace", [17])


def test_thousands_of_replacements_in_one_batch(moody, inject):
    inject(4, "raise always")
    seen, replaced = read(moody, "replace", [4, 5, 6] * 2000, batch_size=6000)
    assert (len(seen), set(seen), replaced) == (6000, {5, 6}, 2000)


def test_bad_samples_are_replaced_alike_for_everyone_and_counted(moody, inject, caplog):
    for index in (4, 5, 30):
        inject(index, "raise always")
    seen, replaced = read(moody, "replace", EVERYTHING[:40] * 2)
    assert replaced == 6 and set(seen) == set(EVERYTHING[:40]) - {4, 5, 30}
    assert [place % 40 for place, index in enumerate(seen) if index != place % 40] == [4, 5, 30] * 2
    assert caplog.text.count("Another sample takes its place") == 3
    assert await_no_trainers(moody)["datasets"][1]["bad"] == 3
    assert read(moody, "replace", EVERYTHING[:40] * 2, batch_size=7) == (seen, 6)
    inject(31, "raise always")
    with pytest.raises(SampleError, match=r"4 bad samples of 50, more than max_bad \(0\.06\)"):
        read(moody, "replace")
    for index in (4, 5, 30, 31):
        inject(index, "")
    assert read(moody, "replace") == (EVERYTHING, 0)
    assert moody.status()["datasets"][1]["bad"] == 0


@pytest.mark.parametrize("world_size", [1, 2])
def test_max_bad_counts_against_the_samples_in_use_over_all_ranks(moody, inject, world_size):
    inject(1, "raise always"), inject(6, "raise always")  # 2 of 50 are allowed, but only 1 of 10.
    options = {"batch_size": 1, "indices": range(10), "world_size": world_size, "prefetch_batches": 1}
    ranks = [RemoteDataset(moody.address, "replace", rank=rank, **options) for rank in range(world_size)]
    with pytest.raises(SampleError, match="2 bad samples of 10, more than max_bad"):
        list(zip(*ranks, strict=True))
    for data in ranks:
        data.close()


def test_a_trainer_that_hangs_every_worker_holds_up_no_other(serve, tmp_path):
    for index in range(10):
        (tmp_path / str(index)).write_text("hang")
    source = {"type": "python", "factory": "tests.faults.moody:Moody", "kwargs": {"folder": str(tmp_path)}}
    server = serve({"workers": 2, "sample_timeout": 1000, "datasets": {"train": {"source": source}}})
    with RemoteDataset(server.address, batch_size=1, seed=1, timeout=0.5) as stuck:
        wait_until(lambda: _tried(stuck) and sum(not path.read_text() for path in tmp_path.iterdir()) >= 2)
        assert read(server, "train", EVERYTHING[10:]) == (EVERYTHING[10:], 0)


def _tried(data):
    with contextlib.suppress(LoaderTimeout):
        next(iter(data))
    return True


def test_a_subset_with_no_good_sample_fails(moody, inject):
    inject(4, "raise always")
    with pytest.raises(SampleError, match="No good sample was found"):
        read(moody, "replace", [4])
