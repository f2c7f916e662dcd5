"""What a batch, an index and an exception may be."""

import collections
import dataclasses
import pickle
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Dataset, default_collate
from torchvision import tv_tensors

from loader_client import LoaderTimeout
from loader_server import DataLoader
from loader_server.dataloader.pickling import FRAME_BYTES, PADDING, dumps, loads
from tests.dataloader.examples import Calls, plain
from tests.kit import wait_until


def round_trip(value):
    frames = []

    def keep_in(buffer):
        if buffer.raw().nbytes >= FRAME_BYTES:
            frames.append(memoryview(bytearray(PADDING + 1) + buffer.raw())[1:])  # Out of alignment.
        return buffer.raw().nbytes < FRAME_BYTES

    return loads(dumps(value, keep_in), frames)


@given(
    st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.complex128]),
    st.lists(st.sampled_from([0, 1, 3, 40]), max_size=3),
    st.data(),
)
def test_any_tensor_arrives_equal_aligned_and_writable(dtype, shape, data):
    tensor = (3 * torch.rand(shape)).to(dtype).permute(data.draw(st.permutations(range(len(shape)))))
    if shape:
        changes = [lambda x: x, lambda x: x[1::2], lambda x: x.expand(2, *x.shape), torch.conj]
        tensor = data.draw(st.sampled_from(changes))(tensor)
    arrived = round_trip(tensor)
    assert arrived.dtype == dtype and torch.equal(arrived, tensor) and arrived.data_ptr() % 16 == 0
    assert arrived.stride() == tensor.clone().stride() or 0 in tensor.shape or 1 in tensor.shape
    assert not arrived.zero_().detach_().any()


def test_a_row_travels_without_the_rest_of_its_table():
    assert len(dumps(torch.zeros(10_000, 4)[7])) < 300


def test_collate_fn_may_return_anything():
    @dataclasses.dataclass
    class Local:
        parts: list

    def collate(samples):
        made_in_worker = collections.namedtuple("Pair", "left right")(1, 2)
        boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(9, 8))
        frozen = np.frombuffer(bytes(FRAME_BYTES), np.uint8)
        sparse, leaf = torch.eye(2).to_sparse(), torch.ones(1, requires_grad=True)
        image, text = Image.new("L", (2, 3), 7), "x" * 2 * FRAME_BYTES
        return Local([made_in_worker, boxes, frozen, sparse, leaf, image, text, lambda: samples, None])

    [batch] = DataLoader(range(2), 2, num_workers=1, collate_fn=collate)
    pair, boxes, array, sparse, leaf, image, text, closure, nothing = batch.parts
    assert type(batch) is Local and pair.right == 2 and closure() == [0, 1] and nothing is None
    assert (type(boxes), boxes.format.name, boxes.canvas_size) == (tv_tensors.BoundingBoxes, "XYWH", (9, 8))
    assert array.flags.writeable and sparse.is_sparse and leaf.requires_grad
    assert image.tobytes() == bytes([7] * 6) and len(text) == 2 * FRAME_BYTES


def test_large_batches_of_changing_size_are_the_callers():
    sizes = [20_000, 20_000, 20_000, 900_000, 30_000, 2_000_000, 5, 20_000] * 2
    dataset = Calls(2 * len(sizes), lambda index: torch.full([sizes[index // 2]], float(index)))
    kept = list(DataLoader(dataset, 2, num_workers=1))
    for number, (batch, size) in enumerate(zip(kept, sizes, strict=True)):
        assert torch.equal(batch, torch.arange(2.0).add(2 * number).view(2, 1).expand(2, size))
        assert batch.data_ptr() % 16 == 0 and not batch.add_(1).is_shared()


def test_a_collate_fn_may_keep_what_it_has_stacked():
    earlier = []

    def collate(samples):
        earlier.append(default_collate(samples))
        return earlier[0].mean(), earlier[-1]

    dataset = Calls(12, lambda index: torch.full([FRAME_BYTES], float(index)))
    assert [mean for mean, _ in DataLoader(dataset, num_workers=1, collate_fn=collate)] == [0] * 12


def test_indices_may_be_of_any_type_and_size():
    class Key(collections.namedtuple("Key", "name")):
        pass

    indices = ["a", None, (1, [2]), Key("b"), {"c": torch.arange(3)}, np.arange(300_000)]
    loader = DataLoader(
        Calls(0, lambda index: index), None, sampler=indices, num_workers=2, collate_fn=lambda x: x
    )
    assert plain(list(loader)) == plain(indices)


class TwoParts(Exception):
    def __init__(self, code, place):
        super().__init__(f"{code} at {place}")
        self.code = code


def test_an_exception_has_its_type_and_the_workers_traceback_and_the_pass_goes_on():
    class Local(Exception):
        pass

    errors = [KeyError("k"), Local("here"), TwoParts(3, "home"), subprocess.CalledProcessError(2, "ls")]
    errors += [UnicodeDecodeError("ascii", b"\xff", 0, 1, "no")]

    def the_users_function(index):
        if index < len(errors):
            raise errors[index]
        return (each for each in "cannot be pickled") if index == len(errors) else index

    batches = iter(DataLoader(Calls(len(errors) + 2, the_users_function), None, num_workers=2))
    for error in errors:
        with pytest.raises(type(error), match="in the_users_function") as caught:
            next(batches)
        assert str(error) in str(caught.value)
        assert getattr(caught.value, "code", None) == getattr(error, "code", None)
    with pytest.raises((TypeError, pickle.PicklingError), match="pickling a batch"):
        next(batches)
    assert list(batches) == [len(errors) + 1]


def test_an_exception_in_worker_init_fn_is_raised():
    with pytest.raises(ZeroDivisionError):
        next(iter(DataLoader(range(4), num_workers=1, worker_init_fn=lambda number: 1 / number)))


def test_after_a_timeout_the_same_batch_comes(tmp_path):
    class Slow(Dataset):
        def __getitem__(self, index):
            wait_until((tmp_path / "go").exists)
            return index

    batches = iter(DataLoader(Slow(), None, sampler=[5], num_workers=1, timeout=0.05))
    with pytest.raises(LoaderTimeout, match=r"DataLoader timed out after 0\.05 seconds"):
        next(batches)
    (tmp_path / "go").touch()
    batches._timeout = 20
    assert list(batches) == [5]
