import copy
import io
import pickle
import random
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import loader_server
from loader_client import RemoteDataset
from loader_client.deliver.floats import floats_in
from loader_client.deliver.placement import Placement
from loader_protocol.samples import Step
from loader_server.intercept import floats
from loader_server.intercept.floats import Floats, defer, reduce_deferred, untouched
from tests.client.batches import deliver, sent
from tests.intercept.stand_ins import installed, run, strides
from tests.kit import MEAN, STD, encoded, one_dataset, picture


def pickled(value):
    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            return reduce_deferred(value)

    Pickler(file := io.BytesIO(), 5).dump(value)
    return file.getvalue()


def assert_same(ours, theirs, where=None, atol=0):
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=atol, equal_nan=True, msg=lambda m: f"{where} {m}"
        )
        assert (type(ours), strides(ours)) == (type(theirs), strides(theirs)), where
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, where, atol)
    else:
        assert np.array_equal(ours, theirs), (where, ours, theirs)


def twins(seed, kind=torch.Tensor, interleaved=False):
    levels = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8).transpose(2, 0, 1)
    real = torch.from_numpy(levels if interleaved else levels.copy()).float().div(255).as_subclass(kind)
    return defer(Floats(levels, (Step("divide", (255.0,)),), interleaved), kind), real


def set_item(x, y):
    x[:, 1:3] = y[:, :2]


def through_alias(x, y):
    x.as_subclass(torch.Tensor).mul_(2)


def through_numpy(x, y):
    x.numpy()[0] = 3


OPERATIONS = [
    set_item,
    through_alias,
    through_numpy,
    lambda x, y: x + y,
    lambda x, y: torch.ones(3, 4, 5) - x,
    lambda x, y: x.add_(y),
    lambda x, y: torch.add(y, 1, out=x),
    lambda x, y: x[1].zero_(),
    lambda x, y: x.view(-1),
    lambda x, y: x.permute(1, 2, 0),
    lambda x, y: x.float(),
    lambda x, y: x.half(),
    lambda x, y: x.contiguous(),
    lambda x, y: x.contiguous().neg_(),
    lambda x, y: x.clone(),
    lambda x, y: x.data,
    lambda x, y: x.mean().item(),
    lambda x, y: x.tolist(),
    lambda x, y: (x.shape, x.size(1), len(x), x.numel(), str(x.dtype), x.is_contiguous()),
    lambda x, y: list(x),
    lambda x, y: repr(x),
    lambda x, y: bool(x),
    lambda x, y: np.asarray(x).copy(),
    lambda x, y: torch.tensor(x),
    lambda x, y: torch.as_tensor(x, dtype=torch.float64),
    lambda x, y: torch.from_dlpack(x),
    lambda x, y: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
    lambda x, y: torch.Tensor(x),
    lambda x, y: torch.FloatTensor(x).mul_(2),
    lambda x, y: torch.autograd.Variable(x) + 1,
    lambda x, y: torch.nn.Parameter(x).detach(),
    lambda x, y: (isinstance(x, torch.FloatTensor), x.type()),
    lambda x, y: np.array([x, y]),
    lambda x, y: torch.zeros(2, 3, 4, 5).copy_(x),
    lambda x, y: v2.Normalize(MEAN, STD)(x),
    lambda x, y: v2.Normalize(MEAN, STD, inplace=True)(x, y),
    lambda x, y: v2.ToDtype(torch.float32, scale=True)(v2.ToImage()(x)),
    lambda x, y: torch.stack([x, y]),
    lambda x, y: torch.stack([torch.stack([x, y]), torch.stack([y, x])]),
    lambda x, y: torch.stack((x, y), dim=1),
    lambda x, y: torch.stack([x, y[:2]]),
    lambda x, y: torch.stack([x, torch.ones(3, 4, 5, dtype=torch.float64)]),
    lambda x, y: torch.cat(tensors=[x, y]),
    lambda x, y: default_collate([(x, 1), (y, 2)]),
    lambda x, y: torch.nn.functional.pad(x, (1, 1)),
    lambda x, y: copy.deepcopy(x),
    lambda x, y: copy.copy(x),
    lambda x, y: pickle.loads(pickle.dumps(x)),
    lambda x, y: pickle.loads(pickled([x, y, torch.stack([y, x, y])])),
    lambda x, y: weakref.ref(x)() * 2,
    lambda x, y: tv_tensors.Image(x),
    lambda x, y: tv_tensors.Mask(x),
    lambda x, y: torch.arange(6).as_subclass(type(x)),
    lambda x, y: torch.tensor(torch.arange(6).as_subclass(type(x))),
    lambda x, y: v2.functional.vertical_flip(x),
    lambda x, y: v2.functional.normalize(x, MEAN, STD, inplace=True),
    lambda x, y: v1.functional.normalize(x, MEAN, STD),
    lambda x, y: v1.functional.normalize(x, MEAN, (1, 0, 1)),
    lambda x, y: v2.functional.normalize(x, MEAN[:2], STD),
    lambda x, y: v2.ToDtype({tv_tensors.Image: torch.float64, "others": None})(x),
    lambda x, y: v2.RandomErasing(1)(x),
]


@installed
def test_random_operations_cannot_tell_a_deferred_tensor_from_a_real_one():
    for seed in range(500):
        draw = random.Random(seed)
        kinds = [draw.choice([torch.Tensor, tv_tensors.Image]) for _ in range(2)]
        ours, theirs = zip(*(twins(seed + n, kinds[n], draw.random() < 0.5) for n in range(2)), strict=True)
        chosen = [seed % len(OPERATIONS), *draw.sample(range(len(OPERATIONS)), 2)]
        results = [], []
        for number in chosen:
            order = draw.choice([1, -1])
            results[0].append(run("exact", OPERATIONS[number], *ours[::order])[:2])
            results[1].append(run("none", OPERATIONS[number], *theirs[::order])[:2])
        assert_same((results[0], ours), (results[1], theirs), (seed, chosen))


def tails():
    from timm.data.transforms import MaybeToTensor

    to_floats = v2.ToDtype(torch.float32, scale=True)
    return [
        [v1.ToTensor()],
        [v1.ToTensor(), v1.Normalize(MEAN, STD)],
        [np.array, v1.ToTensor(), v1.Normalize(0.5, 0.25, inplace=True), v1.Normalize([1], [3])],
        [MaybeToTensor(), v1.Normalize(torch.tensor(MEAN), torch.tensor(STD))],
        [v1.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.Normalize(np.array(MEAN), STD)],
        [v2.ToImage(), to_floats, v2.Normalize(MEAN, STD)],
        [v2.ToImage(), v2.CenterCrop(30), to_floats, v2.Normalize(MEAN, STD), v2.ToPureTensor()],
        [v2.ToImage(), v2.RandomHorizontalFlip(), to_floats, v2.Normalize(MEAN, STD), v2.RandomErasing(0.25)],
        [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomErasing(0.25, value="random", inplace=True)],
    ]


def check_tail(transform, images):
    def batch():
        return default_collate([transform(image) for image in images])

    def listed():
        return [transform(image) for image in images]

    for make in batch, listed:
        theirs, their_draws, _ = run("none", make)
        for optimize, atol in ("exact", 0), ("auto", 2e-6):
            ours, draws, _ = run(optimize, make)
            assert draws == their_draws
            data = pickled(ours)
            assert len(data) < 0.7 * sum(tensor.nbytes for tensor in theirs), transform
            assert_same(pickle.loads(data), theirs, transform, atol)
            if make is listed:  # As from a `python` source.
                assert_same(deliver(ours), default_collate(theirs), transform, atol)
                assert sum(array.nbytes for run in sent(ours) for array in run.arrays) < len(data)
            assert_same(ours, theirs, transform)


@installed
def test_float_tails_travel_as_uint8_and_arrive_as_torchvision_makes_them():
    def lazy(image):
        return Image.open(io.BytesIO(encoded(image, "PNG")))

    images = [picture(40, 56, seed) for seed in range(8)]
    for tail in tails():
        check_tail(v1.Compose(tail), images)
    for first in [], [lazy, v2.CenterCrop(30), v2.RandomVerticalFlip()]:
        check_tail(v2.Compose(first + tails()[5]), images)
    for tail in tails()[:3:2]:
        check_tail(v1.Compose(tail), [image.convert("L") for image in images])


@installed
def test_albumentations_is_deferred_only_where_a_tensor_follows_at_once(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations as A
    from albumentations.pytorch import ToTensorV2

    images = [np.array(picture(40, 56, seed)) for seed in range(4)]
    tail = A.Compose([A.HorizontalFlip(p=1), A.Normalize(), ToTensorV2()], additional_targets={"b": "image"})
    check_tail(lambda image: tail(image=image, mask=image[..., 0])["image"], images)
    check_tail(lambda image: tail(image=image, b=image[::-1])["b"], images)
    twice = A.Normalize(0.5, 0.5)
    for steps, key in [
        ([A.Normalize()], "image"),
        ([A.Normalize(), A.VerticalFlip(p=1), ToTensorV2()], "image"),
        ([A.Normalize(), ToTensorV2(p=0)], "image"),
        ([A.Normalize(p=0), ToTensorV2()], "image"),
        ([A.Normalize(normalization="min_max"), ToTensorV2()], "image"),
        ([A.Sequential([twice], p=1), twice, ToTensorV2()], "image"),
        ([A.Normalize(), ToTensorV2()], "images"),
    ]:
        data = {key: np.stack(images) if key == "images" else images[0]}
        ours, theirs = (run(o, lambda: A.Compose(steps)(**data)[key])[0] for o in ("auto", "none"))  # noqa: B023
        assert not untouched(ours) and not isinstance(theirs, type), steps
        assert_same(ours, theirs, steps)


@installed
def test_a_later_edit_of_the_source_does_not_reach_the_floats():
    def edit_afterwards():
        image = picture(8, 8)
        array, tensor = np.array(image), v1.functional.pil_to_tensor(image)
        made = [*map(v1.ToTensor(), (image, array)), v1.functional.convert_image_dtype(tensor)]
        image.paste(0, (0, 0, 8, 8)), array.fill(0), tensor.zero_()
        return made

    assert_same(run("auto", edit_afterwards)[0], run("none", edit_afterwards)[0])


@installed
def test_a_hook_sees_the_image_before_it_becomes_floats():
    seen, transform = [], v2.Compose(tails()[5])
    transform.transforms[0].register_forward_hook(lambda step, inputs, output: seen.append(output.dtype))
    run("auto", transform, picture(8, 8))
    assert seen == [torch.uint8]


@installed
def test_a_mask_gives_its_classes_back_under_auto():
    mask = np.arange(256, dtype=np.uint8).reshape(16, 16)
    arrived = pickle.loads(pickled(run("auto", v1.ToTensor(), mask)[0]))
    assert torch.equal(arrived[0], torch.from_numpy(mask) / 255)


@installed
def test_a_worker_collates_without_making_floats_or_shared_memory():
    samples = [twins(0)[1], *(twins(seed)[0] for seed in (1, 2))]
    with mock.patch("torch.utils.data.get_worker_info", return_value=object()):
        batch = default_collate(samples)
    assert untouched(batch) and untouched(samples[1])
    assert_same(batch, torch.stack([twins(seed)[1] for seed in range(3)]))
    assert not batch.is_shared()


@installed
def test_transforms_can_still_be_scripted():
    scripted = torch.jit.script(torch.nn.Sequential(v1.Normalize(MEAN, STD), v1.GaussianBlur(3, 1.0)))
    assert_same(*map(scripted, twins(0)))


@installed
def test_c_code_that_asks_for_the_memory_gets_an_error_and_no_null_pointer():
    with torch._C.DisableTorchFunctionSubclass(), pytest.raises(RuntimeError, match="data pointer"):
        twins(0)[0].data_ptr()


def test_this_torch_can_defer_and_one_that_cannot_gives_the_same_floats(monkeypatch):
    assert untouched(twins(0)[0])
    monkeypatch.setattr(floats, "CAN_DEFER", False)
    ours, theirs = twins(0, tv_tensors.Image, interleaved=True)
    assert not untouched(ours)
    assert_same(ours, theirs)


@pytest.mark.parametrize("touched", [False, True])
@pytest.mark.parametrize(
    ("device", "pinned"),
    [("cpu", False), *(pytest.param(d, d == "cpu", marks=pytest.mark.cuda) for d in ("cpu", "cuda"))],
)
def test_the_trainer_makes_the_floats_where_it_wants_them(device, pinned, touched):
    ours, theirs = zip(*map(twins, range(3)), strict=True)
    data = pickled(torch.stack([ours[0], (theirs if touched else ours)[1], ours[2]]))
    with floats_in(Placement(torch.device(device), pinned, channels_last=True)):
        batch = pickle.loads(data)
    assert (batch.device.type, batch.is_pinned()) == (device, pinned)
    assert_same(batch.cpu(), torch.stack(theirs).contiguous(memory_format=torch.channels_last))
    assert pickle.loads(data).is_contiguous()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_samples_of_a_source_may_differ_in_how_they_became_floats(device):
    def samples(side):
        a, b, c, d, e, f = (twins(seed)[side] for seed in range(6))
        return [
            {"views": torch.stack([a, b]), "wide": c, "image": twins(0, tv_tensors.Image)[side]},
            {"views": torch.stack([d, e.neg_()]), "wide": f.double(), "image": twins(1)[side]},
        ]

    ours, theirs = deliver(samples(0), device=device), default_collate(samples(1))
    assert_same([tensor.cpu() for tensor in ours.values()], list(theirs.values()))


class Erased(torch.utils.data.Dataset):
    def __init__(self):
        tail = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), v2.RandomErasing(0.25)]
        self.transform = v2.Compose([v2.ToImage(), *tail])

    def __len__(self):
        return 32

    def __getitem__(self, index):
        torch.manual_seed(index)
        image = self.transform(picture(96, 96, index))
        return image, bool(untouched(image))


@pytest.mark.parametrize("way", ["DataLoader", "source"])
def test_partly_erased_batches_arrive_bit_for_bit_from_real_workers(way, serve):
    if way == "DataLoader":
        batches = list(loader_server.DataLoader(Erased(), 16, num_workers=1, optimize="exact"))
    else:
        source = {"type": "python", "factory": f"{__name__}:Erased", "optimize": "exact"}
        with RemoteDataset(serve(one_dataset({"source": source})).address, "train", batch_size=16) as data:
            batches = list(data)
    with torch.random.fork_rng([]):
        theirs = [images for images, _ in torch.utils.data.DataLoader(Erased(), 16)]
    assert_same([images for images, _ in batches], theirs)
    assert all(0 < deferred.sum() < 16 for _, deferred in batches)
