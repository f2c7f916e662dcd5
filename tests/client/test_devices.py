"""Pinned memory and devices. Each test runs against a stand-in, and on a GPU too where there is one."""

import contextlib
import dataclasses
import json
import threading
from collections import OrderedDict, UserDict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate
from torchvision import tv_tensors

from loader_client.deliver.collate import Collator
from tests.client import fake_gpu
from tests.client.batches import collator, contents, prepare, received, sent, tensors_of
from tests.kit import AUGMENT, NORMALIZE, InProcess, folder_dataset

ROUNDS = 5
"""A GPU's first allocations and kernels synchronise it, which hides a race. Later rounds reuse them."""
BUSY = 100_000_000
"""Cycles, about 50 ms."""
ERASE = [{"RandomErasing": {"p": 1, "value": value}} for value in ("random", [1, 2, 3])]

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    image: object
    label: object


class Encoding(UserDict):
    """Like the BatchEncoding of Transformers, it moves only the tensors at its top level."""

    def to(self, device, *, non_blocking=False):
        self["images"] = self["images"].to(device=device, non_blocking=non_blocking)
        return self


class Plain:
    def __init__(self, images):
        self.images, self.calls = images, []

    def __call__(self):  # As the batches of PyTorch Geometric do.
        yield self.images


class Pinning(Plain):
    def pin_memory(self):
        self.images = self.images.pin_memory()
        self.calls.append("pin_memory")
        return self


class Moving(Pinning):
    def to(self, device):
        self.images = self.images.to(device)
        self.calls.append("to")


@pytest.fixture
def stand_in(monkeypatch):
    with fake_gpu.FakeGpu(monkeypatch) as fake:
        yield fake


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request):
    """What a thread enters to see the GPU."""
    return request.getfixturevalue("stand_in") if request.param == "stand-in" else contextlib.nullcontext()


def receive(gpu, collator, runs):
    """The part of delivery that runs on the receive thread."""

    def work():
        with gpu:
            return prepare(collator, runs)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def typed_samples(number):
    def sample(n):
        image = tv_tensors.Image(torch.full((3, 4, 5), n, dtype=torch.uint8))
        boxes = tv_tensors.BoundingBoxes(
            [[n, 2, 3, 4]], format="XYWH", canvas_size=(4, 5), clamping_mode=None
        )
        return Record(image, {"boxes": boxes, "points": tv_tensors.KeyPoints([[n, 1]], canvas_size=(4, 5))})

    return sent([sample(4 * number + n) for n in range(4)])


@pytest.fixture(scope="module")
def cases(photos, tmp_path_factory):
    """For each case, the runs of some batches that all differ, and a `collate_fn` or None."""
    names = sorted(str(path.relative_to(photos)) for path in photos.glob("*/*.jpg"))[: 4 * ROUNDS]
    coco = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(names)],
        "annotations": [
            {"id": n, "image_id": n, "category_id": 1, "bbox": [n, 3, 20, 30]}
            for n in range(len(names))
            if n % 4
        ],
        "categories": [{"id": 1, "name": "car"}],
    }
    for image in coco["images"]:
        number = int(image["file_name"][-9:-4])
        image.update(height=60 + 7 * (number % 9), width=70 + 11 * (number % 5))
    annotations = tmp_path_factory.mktemp("coco") / "coco.json"
    annotations.write_text(json.dumps(coco))
    source = {"type": "coco", "images": str(photos), "annotations": str(annotations)}

    def batches(dataset):
        made = InProcess(dataset)
        return [received(made.runs(range(4 * n, 4 * n + 4), epoch=n)) for n in range(ROUNDS)]

    def halves(dtype):
        return batches(
            folder_dataset(photos, [*AUGMENT, {"ToDtype": {"dtype": dtype, "scale": True}}, *ERASE])
        )

    erased = batches(folder_dataset(photos, [*AUGMENT, NORMALIZE, *ERASE]))
    return {
        "uint8": (batches(folder_dataset(photos)), None),
        "float": (batches(folder_dataset(photos, [*AUGMENT, NORMALIZE])), None),
        "erased": (erased, None),
        "float16": (halves("float16"), None),
        "bfloat16": (halves("bfloat16"), None),
        "collate_fn": (erased, default_collate),
        "coco": (
            batches({"source": source, "transforms": [{"Resize": {"size": [24, 24]}}, NORMALIZE]}),
            None,
        ),
        "tv_tensors": ([typed_samples(n) for n in range(ROUNDS)], list),
    }


@pytest.fixture(
    params=["uint8", "float", "erased", "float16", "bfloat16", "collate_fn", "coco", "tv_tensors"]
)
def case(request, cases):
    batches, collate_fn = cases[request.param]
    return batches, collate_fn, [prepare(collator(collate_fn=collate_fn), runs)() for runs in batches]


def read_with_a_busy_stream(gpu, case, busy, **options):
    """Without the wait, a busy upload stream leaves a batch unwritten when it is read. Without `record_stream`,
    a busy trainer's stream reads a dropped batch after the next upload has taken its memory."""
    batches, collate_fn, expected = case
    ours, trainer, copies = collator("cuda", collate_fn=collate_fn, **options), torch.cuda.Stream(), []
    with torch.cuda.stream(trainer):
        for runs in batches:
            with torch.cuda.stream(trainer if busy == "trainer" else ours.placement._stream):
                torch.cuda._sleep(BUSY)
            copies.append([tensor.clone() for tensor in tensors_of(receive(gpu, ours, runs)())])
        for tensors, batch in zip(copies, expected, strict=True):
            assert {tensor.device for tensor in tensors} == {
                torch.device("cuda", torch.cuda.current_device())
            }
            assert contents(tensors) == contents(tensors_of(batch))
    return copies


@pytest.mark.parametrize(("busy", "channels_last"), [("upload", False), ("trainer", True)])
def test_cuda_batches_equal_the_hosts_whichever_stream_is_busy(case, gpu, busy, channels_last):
    for tensor in read_with_a_busy_stream(gpu, case, busy, channels_last=channels_last)[0]:
        assert tensor.dim() != 4 or tensor.is_contiguous(memory_format=torch.channels_last) == channels_last


@pytest.mark.parametrize(("busy", "call"), [("upload", "wait_event"), ("trainer", "record_stream")])
def test_that_test_fails_without_the_call_that_it_guards(cases, gpu, monkeypatch, busy, call):
    batches, _ = cases["uint8"]
    case = batches, None, [prepare(collator(), runs)() for runs in batches]
    monkeypatch.setattr(torch.cuda.Stream if call == "wait_event" else torch.Tensor, call, lambda *_: None)
    with pytest.raises(AssertionError):
        read_with_a_busy_stream(gpu, case, busy)


def test_pinned_batches_equal_the_hosts(case, gpu):
    batches, collate_fn, expected = case
    batch = receive(gpu, collator(pin_memory=True, collate_fn=collate_fn), batches[0])()
    assert all(tensor.is_pinned() for tensor in tensors_of(batch) if tensor.numel())
    assert contents(batch) == contents(expected[0])


def test_no_copy_to_mps_is_left_running(case, stand_in):
    batches, collate_fn, expected = case
    batch = receive(stand_in, collator("mps", collate_fn=collate_fn), batches[0])()
    assert {tensor.device.type for tensor in tensors_of(batch)} == {"mps"}
    assert contents(batch) == contents(expected[0])


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_erasing_is_one_upload_that_the_receive_thread_prepares(cases, stand_in, monkeypatch, device):
    ours, (batches, _) = collator(device), cases["erased"]
    waiting = [receive(stand_in, ours, runs) for runs in batches]
    monkeypatch.delattr(np.random, "default_rng")
    for later in waiting:
        later()
    assert len(stand_in.uploads) == 3 * ROUNDS + 1  # Images, fills and labels. Scale and shift go once.
    if device == "cuda":
        assert all(thread is not threading.current_thread() and alone for thread, alone in stand_in.uploads)


def containers(samples):
    images = torch.stack([sample.image for sample in samples])
    return [
        samples,
        tv_tensors.Image(images),
        Pair(images, "text"),
        OrderedDict(images=images),
        Encoding(images=images, labels=[{"boxes": images + 1}]),
        MappingProxyType({"images": images}),
        Plain(images),
    ]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_what_a_collate_fn_returns_keeps_its_classes(gpu, device, channels_last):
    expected = prepare(collator(collate_fn=containers), typed_samples(0))()
    batch = receive(gpu, collator(device, True, channels_last, containers), typed_samples(0))()
    assert contents(batch) == contents(expected)
    for tensor in tensors_of(batch):
        assert tensor.is_pinned() if device == "cpu" else tensor.device.type == "cuda"
        assert tensor.dim() != 4 or tensor.is_contiguous(memory_format=torch.channels_last) == channels_last


def test_a_batchs_own_copy_to_mps_is_not_left_running(stand_in):
    assert collator("mps").placement.move(Encoding(images=torch.ones(2)))["images"].device.type == "mps"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_stacked_tv_tensors_keep_their_classes_where_torch_would(gpu, device):
    later = receive(gpu, collator(device, True), typed_samples(0))
    with tv_tensors.set_return_type("TVTensor"):
        batch, expected = later(), prepare(collator(), typed_samples(0))()
    assert isinstance(batch.label["boxes"], tv_tensors.BoundingBoxes)
    assert contents(batch) == contents(expected)
    assert {tensor.device.type for tensor in tensors_of(batch)} == {device}


@pytest.mark.parametrize(
    ("kind", "device", "calls"),
    [
        (Pinning, "cpu", ["pin_memory"]),
        (Pinning, "cuda", ["pin_memory"]),
        (Moving, "cpu", ["pin_memory"]),
        (Moving, "cuda", ["pin_memory", "to"]),
    ],
)
def test_a_batchs_own_methods_are_used(gpu, kind, device, calls):
    [batch] = collator(device, True).placement.move([kind(torch.arange(3))])
    assert (type(batch), batch.calls, batch.images.cpu().tolist()) == (kind, calls, [0, 1, 2])
    assert batch.images.is_pinned() if device == "cpu" else batch.images.device.type == "cuda"


def test_a_tensor_that_a_batch_leaves_unpinned_is_no_pageable_copy(stand_in):
    batch = Pinning(torch.ones(2))
    batch.labels = torch.ones(2)
    assert collator("cuda").placement.move(batch).labels.device.type == "cuda"


def test_moving_leaves_alone_what_is_not_the_batchs():
    original, model = Plain(deque([torch.ones(2)])), torch.nn.Linear(1, 1)
    original.model, original.itself, original.packed = model, original, pack_sequence([torch.ones(2)])
    moved = collator("meta").placement.move(original)
    assert type(moved.images) is deque and moved.images[0].is_meta and not original.images[0].is_meta
    assert moved.model is model and not model.weight.is_meta
    assert moved.packed.data.is_meta and not moved.packed.batch_sizes.is_meta


@pytest.mark.parametrize("collate_fn", [None, default_collate])
def test_a_remote_dataset_delivers_to_the_trainers_gpu_and_stream(remote, gpu, monkeypatch, collate_fn):
    def on_the_receive_thread(*arguments, call=Collator.__call__):
        with gpu:
            return call(*arguments)

    expected = list(remote("float", collate_fn=collate_fn))
    monkeypatch.setattr(Collator, "__call__", on_the_receive_thread)
    with torch.cuda.stream(torch.cuda.Stream()):
        batches = list(remote("float", device="cuda", collate_fn=collate_fn))
        assert {tensor.device.index for tensor in tensors_of(batches)} == {torch.cuda.current_device()}
        assert contents(batches) == contents(expected)
