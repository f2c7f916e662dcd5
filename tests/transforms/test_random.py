"""Random parameters follow torchvision's distributions, and timm's."""

import functools

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms.v2.functional._geometry import _get_inverse_affine_matrix

from loader_server.pipeline.keys import Keys
from loader_server.sample.sample import Sample
from loader_server.transforms import blur, colour
from loader_server.transforms.auto_augment import PAIRS
from loader_server.transforms.policies import BLENDS, Policy
from tests.kit import picture
from tests.transforms.reference import (
    applied,
    assert_same_distribution,
    sample_of,
    timm_twin,
    transform_of,
    twin,
)
from tests.transforms.tolerances import plain_name

COUNT = 2000
IMAGE = picture(30, 40)


def draws_of(transform):
    """As the server makes them."""
    return Keys(1, 2, np.arange(COUNT), np.arange(COUNT)).draws(transform.draws).tolist()


def parameters(name, image, **arguments):
    transform = twin(name, **arguments)
    return [transform.make_params([image]) for _ in range(COUNT)]


def calls(monkeypatch, owner, method, name, **arguments):
    """The arguments that a transform passes to a method, which is kept from running."""
    seen, transform = [], transform_of(name, **arguments)
    monkeypatch.setattr(owner, method, lambda *given: seen.append(given))
    for draws in draws_of(transform):
        transform(sample_of(IMAGE), draws)
    return seen


@pytest.mark.parametrize(
    ("size", "arguments"),
    [((375, 500), {}), ((40, 900), {}), ((900, 40), {"scale": [0.5, 1]}), ((64, 64), {"ratio": [0.3, 2]})],
)
def test_random_resized_crop(size, arguments):
    transform = transform_of("RandomResizedCrop", size=8, **arguments)
    theirs = parameters("RandomResizedCrop", Image.new("RGB", size[::-1]), size=8, **arguments)
    assert_same_distribution(
        [transform.window(*size, draws) for draws in draws_of(transform)],
        [(p["top"], p["left"], p["height"], p["width"]) for p in theirs],
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {"size": [27, 35]},
        {"size": [30, 40], "padding": 2, "padding_mode": "reflect"},
        {"size": [33, 38], "pad_if_needed": True, "fill": 9},
    ],
)
def test_random_crop_gives_the_same_crops_as_often(arguments):
    transform, theirs = transform_of("RandomCrop", **arguments), twin("RandomCrop", **arguments)
    assert_same_outcomes([applied(transform, IMAGE, draws) for draws in draws_of(transform)], theirs)


def assert_same_outcomes(ours, transform):
    ours, theirs = [x.tobytes() for x in ours], [transform(IMAGE).tobytes() for _ in range(COUNT)]
    assert set(ours) == set(theirs) and len(set(ours)) > 1
    numbers = {outcome: number for number, outcome in enumerate(sorted(set(ours)))}
    assert_same_distribution([numbers[x] for x in ours], [numbers[x] for x in theirs])


MOVES = [
    {"RandomHorizontalFlip": {"p": 1}},
    {"Pad": {"padding": [1, 0, 0, 0]}},
    {"RandomSolarize": {"threshold": 99}},
]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomHorizontalFlip", {}),
        ("RandomVerticalFlip", {"p": 0.2}),
        ("RandomSolarize", {"threshold": 100}),
        ("RandomPosterize", {"bits": 2, "p": 0.3}),
        ("RandomApply", {"transforms": MOVES}),
        ("RandomApply", {"transforms": MOVES, "p": 0.8}),
        ("RandomChoice", {"transforms": MOVES}),
        ("RandomChoice", {"transforms": [{"Compose": {"transforms": MOVES}}, *MOVES], "p": [5, 0, 1, 2]}),
        ("RandomOrder", {"transforms": MOVES}),
    ],
)
def test_choices(name, arguments):
    transform = transform_of(name, **arguments)
    assert_same_outcomes(
        [applied(transform, IMAGE, draws) for draws in draws_of(transform)], twin(name, **arguments)
    )


def test_random_grayscale():
    transform = transform_of("RandomGrayscale")
    greys = [not np.ptp(applied(transform, IMAGE, draws), axis=2).any() for draws in draws_of(transform)]
    assert np.mean(greys) == pytest.approx(twin("RandomGrayscale").p, abs=0.025)


@pytest.mark.parametrize("arguments", [{}, {"scale": [0.5, 0.9], "ratio": [0.5, 1]}])
def test_random_erasing(arguments):
    transform = transform_of("RandomErasing", p=1, **arguments)
    theirs = parameters("RandomErasing", torch.zeros(3, 60, 80), **arguments)
    assert_same_distribution(
        [transform.rectangle(60, 80, draws)[:4] for draws in draws_of(transform)],
        [(0, 0, 0, 0) if p["v"] is None else (p["i"], p["j"], p["h"], p["w"]) for p in theirs],
    )
    half = transform_of("RandomErasing")
    assert np.mean([half.rectangle(60, 80, d)[2] > 0 for d in draws_of(half)]) == pytest.approx(0.5, abs=0.04)


def test_color_jitter(monkeypatch):
    arguments = {"brightness": 1.4, "contrast": 0.4, "saturation": [0.1, 0.3], "hue": 0.2}
    seen = calls(monkeypatch, colour.Toning, "tone", "ColorJitter", **arguments)
    samples = [{call[2].__name__: call[3] for call in seen[n : n + 4]} for n in range(0, len(seen), 4)]
    assert_same_distribution(
        [[*map(sample.get, arguments), *map(list(arguments).index, sample)] for sample in samples],
        [
            [*(p[f"{name}_factor"] for name in arguments), *p["fn_idx"].tolist()]
            for p in parameters("ColorJitter", IMAGE, **arguments)
        ],
    )


def test_gaussian_blur(monkeypatch):
    transform, sigmas = transform_of("GaussianBlur", kernel_size=23), []
    monkeypatch.setattr(blur, "_kernel", lambda size, sigma: sigmas.append(sigma) or np.ones(1))
    for draws in draws_of(transform):
        applied(transform, IMAGE, draws)
    theirs = [p["sigma"] for p in parameters("GaussianBlur", IMAGE, kernel_size=23)]
    assert_same_distribution(np.reshape(sigmas, (-1, 2)), theirs)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomRotation", {"degrees": [10, 70]}),
        ("RandomAffine", {"degrees": 0, "translate": [0.1, 0.3]}),
        ("RandomAffine", {"degrees": [0, 40], "scale": [0.5, 1.2], "shear": 20}),
        ("RandomAffine", {"degrees": 15, "shear": [0, 10, -30, -20]}),
    ],
)
def test_warps(name, arguments, monkeypatch):
    plain = {"translate": (0, 0), "scale": 1, "shear": (0, 0)}
    theirs = [
        {**plain, "angle": -p["angle"]} if name == "RandomRotation" else p
        for p in parameters(name, IMAGE, **arguments)
    ]
    assert_same_distribution(
        [call[1] for call in calls(monkeypatch, Sample, "warp", name, **arguments)],
        [_get_inverse_affine_matrix([20, 15], **p, inverted=False) for p in theirs],
    )


def test_random_perspective(monkeypatch):
    matrices = [
        np.linalg.inv(call[1]) for call in calls(monkeypatch, Sample, "warp", "RandomPerspective", p=0.7)
    ]
    assert len(matrices) == pytest.approx(0.7 * COUNT, rel=0.06)
    assert_same_distribution(
        [(matrix / matrix[2, 2]).ravel()[:8].round(3) for matrix in matrices],
        [np.round(p["coefficients"], 3) for p in parameters("RandomPerspective", IMAGE)],
    )


def test_random_zoom_out(monkeypatch):
    sides = [call[1] for call in calls(monkeypatch, Sample, "pad", "RandomZoomOut", p=0.7)]
    assert len(sides) == pytest.approx(0.7 * COUNT, rel=0.06)
    assert_same_distribution(sides, [p["padding"] for p in parameters("RandomZoomOut", IMAGE)])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ScaleJitter", {"target_size": [90, 50]}),
        ("RandomShortestSize", {"min_size": [20, 33, 70], "max_size": 80}),
    ],
)
def test_random_sizes(name, arguments, monkeypatch):
    assert_same_distribution(
        [call[1:3] for call in calls(monkeypatch, Sample, "resize", name, **arguments)],
        [p["size"] for p in parameters(name, IMAGE, **arguments)],
    )


def test_random_iou_crop():
    corners, arguments = (
        np.array([[20.0, 30, 200, 280], [240, 100, 300, 220]]),
        {"trials": 3, "max_aspect_ratio": 1.2},
    )
    transform, generator = transform_of("RandomIoUCrop", **arguments), np.random.default_rng(0)
    boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(300, 400))
    assert_same_distribution(
        [transform.window(300, 400, corners, generator) or (0,) * 4 for _ in range(COUNT)],
        [
            [p.get(key, 0) for key in ("top", "left", "height", "width")]
            for p in parameters("RandomIoUCrop", boxes, **arguments)
        ],
    )


def steps_of(monkeypatch, owner, method, transform):
    """For each sample, the arguments after `sample` of each call to the method."""
    samples = []
    monkeypatch.setattr(owner, method, lambda *given: samples[-1].append(given[2:]))
    for draws in draws_of(transform):
        samples.append([])
        transform(sample_of(IMAGE), draws)
    return samples


def test_random_photometric_distort(monkeypatch):
    names, ours = ("brightness", "contrast", "saturation", "hue"), []
    for steps in steps_of(
        monkeypatch, colour.Toning, "tone", transform_of("RandomPhotometricDistort", p=0.7)
    ):
        given = {change.__name__: amounts for change, *amounts in steps}
        early = [name for name in given if name in ("contrast", "hue")] == ["contrast", "hue"]
        ours.append([*(given.get(name, [9])[0] for name in names), early, *given.get("permute", [9] * 3)])
    theirs = []
    for p in parameters("RandomPhotometricDistort", IMAGE, p=0.7):
        factors, order = [p[f"{name}_factor"] or 9 for name in names], p["channel_permutation"]
        early = p["contrast_before"] and 9 not in factors[1::2]
        theirs.append([*factors, early, *([9] * 3 if order is None else order.tolist())])
    assert_same_distribution(ours, theirs)


def assert_same_operations(ours, theirs):
    """Each sample is a list of operations, as a name and an amount."""
    names = sorted({name for steps in theirs for name, _ in steps})

    def described(samples):
        return [
            [len(s), len(dict(s)), *(names.index(name) for name, _ in s[:1] + s[-1:])] for s in samples if s
        ]

    assert_same_distribution(described(ours), described(theirs))
    assert_same_distribution(*([len(steps) for steps in samples] for samples in (ours, theirs)))
    for name in names:
        assert_same_distribution(
            *([round(a, 3) for steps in samples for n, a in steps if n == name] for samples in (ours, theirs))
        )


def operations_of(monkeypatch, transform):
    without_amount = ("Identity", "AutoContrast", "Equalize", "Invert")
    return [
        [(name, 0 if name in without_amount else amount) for name, amount, *_ in steps]
        for steps in steps_of(monkeypatch, Policy, "operate", transform)
    ]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandAugment", {}),
        ("TrivialAugmentWide", {}),
        *(("AutoAugment", {"policy": policy}) for policy in ("imagenet", "cifar10", "svhn")),
    ],
)
def test_torchvisions_policies(name, arguments, monkeypatch):
    def note(image, operation, amount, **_):
        amount = {"Solarize": 255 * amount, "TranslateX": int(amount), "TranslateY": int(amount)}.get(
            operation, amount
        )
        theirs[-1].append((operation, amount + (operation in BLENDS)))
        return image

    transform, theirs = twin(name, **arguments), []
    transform._apply_image_or_video_transform = note
    for _ in range(COUNT):
        theirs.append([])
        transform(IMAGE)
    assert_same_operations(operations_of(monkeypatch, transform_of(name, **arguments)), theirs)


@pytest.mark.parametrize("policy", PAIRS)
def test_the_learned_policies_are_torchvisions(policy):
    assert PAIRS[policy] == [
        [(name, probability, (magnitude or 0) / 9) for name, probability, magnitude in pair]
        for pair in twin("AutoAugment", policy=policy)._policies
    ]


@pytest.mark.parametrize(
    "policy",
    [
        "rand",
        "rand-m9-mstd0.5-inc1",
        "rand-m7-n3-p0.8-mstd101",
        "rand-m20-mstd6-mmax30-inc1",
        "rand-m20-mstd6-mmax30-inc0",
        "rand-mstd3-m6-t3a",
        "rand-tweights-n9-m5",
        "rand-t3aw-n4-p1-mstd1",
    ],
)
def test_timms_policies(policy, monkeypatch):
    def note(name, image, amount=0, **_):
        amount *= {"TranslateX": image.width, "TranslateY": image.height}.get(name, 1)
        # These two of timm's functions bound or turn their argument.
        theirs[-1].append(
            (name, {"Posterize": min(8, max(0, amount)), "Desaturate": 1 - amount}.get(name, amount))
        )
        return image

    transform, theirs = timm_twin(policy), []
    for operation in transform.ops:
        operation.aug_fn = functools.partial(note, plain_name(operation))
    for _ in range(COUNT):
        theirs.append([])
        transform(IMAGE)
    assert_same_operations(operations_of(monkeypatch, transform_of("TimmRandAugment", policy=policy)), theirs)


def test_timms_defaults_and_its_random_interpolation(monkeypatch):
    transform, default = transform_of("TimmRandAugment", policy="rand"), timm_twin("rand")
    theirs = timm_twin("rand", interpolation="random")
    assert default.ops[0].kwargs == {
        "fillcolor": transform.fill,
        "resample": Image.Resampling[transform.interpolation.upper()],
    }
    kinds = [
        call[4]
        for call in calls(
            monkeypatch, Policy, "operate", "TimmRandAugment", policy="rand", interpolation="random"
        )
    ]
    assert set(kinds) == {kind.name.lower() for kind in theirs.ops[0].kwargs["resample"]}
    assert kinds.count("bicubic") == pytest.approx(len(kinds) / 2, rel=0.1)
