"""Random parameters follow torchvision's distributions."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2.functional._geometry import _get_inverse_affine_matrix

from loader_server.pipeline.keys import Keys
from loader_server.sample.sample import Sample
from loader_server.transforms import blur, colour
from loader_server.transforms.policies import OPERATIONS, _Policy
from tests.kit import picture
from tests.transforms.reference import applied, assert_same_distribution, sample_of, transform_of, twin

COUNT = 2000
IMAGE = picture(30, 40)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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


@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
def test_policies(name, monkeypatch):
    transform, theirs = twin(name), []
    assert tuple(transform._AUGMENTATION_SPACE) == OPERATIONS
    transform._apply_image_or_video_transform = lambda image, *chosen, **_: theirs.append(chosen) or image
    for _ in range(COUNT):
        transform(IMAGE)
    ours = []
    for _, _, which, sign, magnitude in calls(monkeypatch, _Policy, "operate", name):
        operation = OPERATIONS[int(which * len(OPERATIONS))]
        bins, signed = transform._AUGMENTATION_SPACE[operation]
        amounts = bins(31, 30, 40)
        ours.append(
            (
                operation,
                0 if amounts is None else float(amounts[magnitude]) * (-1 if signed and sign < 0.5 else 1),
            )
        )
    assert len(ours) == len(theirs) and len(Counter(operation for operation, _ in ours)) == 14
    assert_same_distribution(
        *([(OPERATIONS.index(o), amount) for o, amount in rows] for rows in (ours, theirs))
    )
