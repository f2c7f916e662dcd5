import gc
import pickle
import random

import pytest

import loader_server
from loader_client import LoaderError, LoaderTimeout, RemoteDataset, SampleError
from loader_client.order import permutation
from loader_client.receive.receiver import Receiver

SIZE, BAD = 23, 5
SOURCE = f"""
import pathlib, time

class Numbers:
    def __init__(self, bad=None, gate=None):
        self.bad, self.gate = bad, gate

    def __len__(self):
        return {SIZE}

    def __getitem__(self, index):
        while self.gate and index == 8 and not pathlib.Path(self.gate).exists():
            time.sleep(0.01)
        if index == self.bad:
            raise ValueError("bad record")
        return index
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("numbers")


@pytest.fixture(scope="module")
def address(folder, private_folders):
    (folder / "numbered.py").write_text(SOURCE)
    kwargs = {"good": {}, "bad": {"bad": BAD}, "slow": {"gate": str(folder / "gate")}}
    source = {"type": "python", "factory": "numbered:Numbers"}
    datasets = {name: {"source": {**source, "kwargs": each}} for name, each in kwargs.items()}
    (folder / "data.yaml").write_text(str({"workers": 2, "datasets": datasets}))
    with loader_server.start(folder / "data.yaml") as server:
        yield server.address


class Reference:
    """What the manual says about epochs, in lists."""

    def __init__(self, order, batch_size):
        self.order, self.batch_size = order, batch_size
        self.state, self.next, self.restored = (0, 0, False), (0, 0), None

    def set_epoch(self, epoch):
        self.restored = self.restored if self.restored and self.restored[0] == epoch else None
        self.state = self.restored or (epoch, 0, False)
        self.next = self.state[:2]

    def load(self, state):
        self.state = self.restored = state
        self.next = (state[0] + 1, 0) if state[2] else state[:2]

    def batch(self, epoch, start):
        return self.order(epoch)[start : start + self.batch_size]

    def begin(self):
        epoch, start = self.next
        self.state, self.next, self.restored = (epoch, start, start == SIZE), (epoch + 1, 0), None
        return epoch, start


class Shuffler:
    def __init__(self):
        self.rng = random.Random()

    def set_epoch(self, epoch):
        self.rng.seed(epoch)

    def __len__(self):
        return SIZE

    def __iter__(self):
        return iter(self.rng.sample(range(SIZE), SIZE))


ORDERS = [
    (dict, lambda epoch: list(range(SIZE))),
    (lambda: {"shuffle": True}, lambda epoch: permutation(SIZE, 0, epoch).tolist()),
    (lambda: {"sampler": Shuffler()}, lambda epoch: random.Random(epoch).sample(range(SIZE), SIZE)),
]


def outcome(batches):
    try:
        return next(batches).tolist()
    except SampleError:
        return "error"
    except StopIteration:
        return []


@pytest.mark.parametrize("seed", range(12))
def test_random_use_matches_a_plain_reference(address, seed):
    dice, (options, order) = random.Random(seed), ORDERS[seed % 3]
    model = Reference(order, dice.choice([3, 4, 7, 12, SIZE]))
    depth = dice.randint(1, 5)
    loader = RemoteDataset(address, "bad", batch_size=model.batch_size, prefetch_batches=depth, **options())
    saved, batches, log = [loader.state_dict()], None, []
    weights = {"step": 14, "break": 1, "peek": 3, "set_epoch": 1, "save": 2, "load": 1, "close": 0.2}

    def place(state):
        return state["epoch"], state["samples"], state["complete"]

    def expected(batch):
        return "error" if BAD in batch else batch

    for action in dice.choices(list(weights), list(weights.values()), k=150):
        log.append(action)
        if action in ("break", "set_epoch", "load"):
            batches = None
        if action == "peek" and batches is not None:
            assert outcome(iter(loader)) == expected(model.batch(*model.next)), log
        elif action in ("step", "peek"):
            if batches is None:
                batches, (epoch, start) = iter(loader), model.begin()
            batch = model.batch(epoch, start)
            assert outcome(batches) == expected(batch), log
            start += len(batch)
            if BAD not in batch:
                model.state = (epoch, start, start == SIZE)
            if action == "peek" or not batch:
                batches = None
        elif action == "set_epoch":
            chosen = dice.choice([model.state[0], dice.randrange(4)])
            dice.choice([loader, loader.sampler]).set_epoch(chosen)
            model.set_epoch(chosen)
        elif action == "save":
            saved.append(loader.state_dict())
        elif action == "load":
            loader.load_state_dict(state := dice.choice(saved))
            model.load(place(state))
        elif action == "close":
            loader.close()
        assert place(loader.state_dict()) == model.state, log
    loader.close()


def test_a_time_out_skips_nothing(address, folder):
    with RemoteDataset(address, "slow", batch_size=4, timeout=0.3) as loader:
        batches, seen = iter(loader), []
        while len(seen) < SIZE:
            try:
                seen += next(batches).tolist()
            except LoaderTimeout:
                if len(seen) == 8:
                    (folder / "gate").touch()
        assert seen == list(range(SIZE))


def test_a_lost_connection_skips_nothing(address, monkeypatch):
    def lose(receiver, pending):
        receiver.close()
        raise LoaderError("lost")

    with RemoteDataset(address, "good", batch_size=4) as loader:
        batches = iter(loader)
        next(batches)
        with monkeypatch.context() as patch, pytest.raises(LoaderError, match="lost"):
            patch.setattr(Receiver, "take", lose)
            next(batches)
        assert [index for batch in batches for index in batch.tolist()] == list(range(4, SIZE))


@pytest.mark.parametrize(
    ("raised", "caught", "following"),
    [(KeyError, KeyError, 4), (StopIteration, LoaderError, 4), (KeyboardInterrupt, KeyboardInterrupt, 0)],
)
def test_an_error_in_collate_fn_costs_its_batch_and_an_interrupt_nothing(address, raised, caught, following):
    errors = [raised]

    def collate(samples):
        if errors:
            raise errors.pop()
        return samples

    with RemoteDataset(address, "good", batch_size=4, collate_fn=collate) as loader:
        batches = iter(loader)
        with pytest.raises(caught):
            next(batches)
        assert [index for batch in batches for index in batch] == list(range(following, SIZE))


def test_an_iterator_that_is_kept_holds_back_no_later_pass(remote):
    loader = remote(batch_size=50, shuffle=True)
    kept = iter(loader)
    next(kept)
    for epoch in (1, 2):
        assert len(list(loader)) == 2
        assert (loader.state_dict()["epoch"], loader.state_dict()["complete"]) == (epoch, True)


def test_a_whole_pass_inside_the_loop_leaves_the_next_epoch_alone(remote):
    loader = remote(batch_size=50, shuffle=True, with_index=True)
    for _ in loader:
        list(loader)
    assert next(iter(loader))[2].tolist() == permutation(100, 0, 1)[:50].tolist()


def test_a_loader_pickles_inside_its_loop(remote):
    loader = remote(batch_size=50)
    for _ in loader:
        assert pickle.loads(pickle.dumps(loader)).state_dict() == loader.state_dict()


def test_a_loop_that_an_error_ended_is_over_without_the_collector(address):
    gc.disable()
    try:
        with RemoteDataset(address, "bad", batch_size=4) as loader:
            assert [outcome(batches) for batches in [iter(loader)] * 2] == [[0, 1, 2, 3], "error"]
            next(iter(loader))
            assert loader.state_dict()["epoch"] == 1
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "name", ["batch_size", "shuffle", "seed", "collate_fn", "transform", "sampler", "epoch"]
)
def test_assignments_raise(remote, name):
    loader = remote()
    for target in (loader, loader.dataset, loader.sampler):
        with pytest.raises(AttributeError, match=f"{name} .*would have no effect"):
            setattr(target, name, 1)


def test_a_subclass_may_have_attributes_of_its_own(address):
    class Mine(RemoteDataset):
        pass

    loader = Mine(address, "good", batch_size=4)
    loader.note = "mine"
    assert loader.note == "mine"
    with pytest.raises(AttributeError, match="no effect"):
        loader.batch_size = 8
