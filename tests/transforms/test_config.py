"""How transforms are written, and what is said about those written wrongly."""

import inspect
import sys

import pytest
from torchvision.transforms import v2

from loader_protocol.hashing import digest
from loader_server.errors import ServerError
from loader_server.transforms.containers import describe
from loader_server.transforms.table import TRANSFORMS
from tests.kit import run_python
from tests.transforms.reference import transforms_of

REQUIRED = {
    "size": 8,
    "padding": 1,
    "degrees": 5,
    "kernel_size": 3,
    "threshold": 9,
    "transforms": ["ToTensor"],
    "dtype": "uint8",
    "mean": [0.5],
    "std": [0.5],
    "bits": 2,
    "sharpness_factor": 2,
    "target_size": [8, 9],
    "min_size": 8,
}


@pytest.mark.parametrize("name", sorted(set(TRANSFORMS) - {"Views", "ResizeToCover", "TimmRandAugment"}))
def test_arguments_and_defaults_are_torchvisions(name):
    parameters = inspect.signature(getattr(v2, name)).parameters
    assert set(TRANSFORMS[name].model_fields) == set(parameters)
    needed = {key: REQUIRED[key] for key, p in parameters.items() if p.default is p.empty}
    defaults = {key: p.default for key, p in parameters.items() if p.default is not p.empty}
    assert describe(transforms_of({name: needed})) == describe(transforms_of({name: needed | defaults}))
    if parameters:
        first = next(iter(parameters))
        assert (TRANSFORMS[name].first_argument or next(iter(TRANSFORMS[name].model_fields))) == first


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"Resize": 32}, {"Resize": {"size": [32], "interpolation": "InterpolationMode.BILINEAR"}}),
        ({"Resize": {"size": 9, "interpolation": 3}}, {"Resize": {"interpolation": "bicubic", "size": 9}}),
        ({"ColorJitter": 0.5}, {"ColorJitter": {"brightness": [0.5, 1.5], "hue": 0}}),
        ({"ColorJitter": "1e-1"}, {"ColorJitter": 0.1}),
        ({"RandomRotation": "30"}, {"RandomRotation": [-30, 30]}),
        ({"RandomResize": {"min_size": 2, "max_size": 5}}, {"RandomResize": {"max_size": 5, "min_size": 2}}),
        ({"AutoAugment": "cifar10"}, {"AutoAugment": {"policy": "AutoAugmentPolicy.CIFAR10"}}),
        ({"TimmRandAugment": "rand-m9-inc1"}, {"TimmRandAugment": {"policy": "rand-inc1-m9"}}),
        ({"RandomAutocontrast": 1}, {"RandomAutocontrast": {"p": 1, "deterministic": True}}),
        ({"RandomShortestSize": 8}, {"RandomShortestSize": {"min_size": [8], "deterministic": True}}),
        ("RandomZoomOut", {"RandomZoomOut": {"deterministic": False}}),
        ({"RandomApply": ["ToTensor"]}, {"RandomApply": {"p": 0.5, "transforms": [{"ToTensor": None}]}}),
    ],
)
def test_spellings_of_one_transform_are_one_recipe(one, other):
    assert digest(describe(transforms_of(one))) == digest(describe(transforms_of(other)))


def test_nested_transforms_count_in_the_recipe():
    recipes = [
        {"RandomApply": [inner]} for inner in ("RandomInvert", "RandomEqualize", {"Pad": 1}, {"Pad": 2})
    ]
    assert len({digest(describe(transforms_of(entry))) for entry in recipes}) == 4


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("RandomHorizontalFlp", "Did you mean 'RandomHorizontalFlip'"),
        ("colorjitter", "Did you mean 'ColorJitter'"),
        ("RandomPerspectiv", "Did you mean 'RandomPerspective'"),
        ({"RandomApply": ["Greyscale"]}, "RandomApply.transforms: .*Did you mean 'Grayscale'"),
        ({"Resize": {"sizes": 3}}, "transforms.Resize: unknown key 'sizes'. Did you mean 'size'"),
        ({"Views": {"transforms": [{"Pad": {"pading": 3}}]}}, "Did you mean 'padding'"),
        ({"JPEG": {"qualty": 3}}, "transforms.JPEG: unknown key 'qualty'. Did you mean 'quality'"),
        ({"AugMix": {"interpolation": "bilnear"}}, "Did you mean 'bilinear'"),
        ({"RandomInvert": {"p": 2}}, "torchvision refuses"),
        ("JPEG", "quality"),
        ({"AutoAugment": {"policy": "cifar"}}, "'cifar10'"),
        ({"RandomEqualize": {"deterministic": True}}, "RandomEqualize: draws random numbers"),
        ({"RandomZoomOut": {"side_range": [0.5, 2]}}, "start at 1"),
        ({"TimmRandAugment": "augmix-m5"}, "policy: should be like 'rand-"),
        ({"TimmRandAugment": "rand-m9-w0"}, "unknown section 'w0'"),
        ({"TimmRandAugment": "rand-m9.5"}, "unknown section 'm9.5'.*whole number"),
        ({"TimmRandAugment": "rand-tfour"}, "unknown section 'tfour'"),
        ({"TimmRandAugment": "rand-m9-m5"}, "has m twice"),
        ({"TimmRandAugment": "rand-t3aw-n15"}, "n of at most 14"),
        ({"TimmRandAugment": {"policy": "rand", "interpolation": "box"}}, "bicubic or random"),
        ("MixUp", "training loop"),
        ("Resize", "'size' is missing"),
        ({"Resize": {"size": 8, "interpolation": "cubic"}}, "'bicubic'"),
        ({"Resize": None, "size": 8}, "write a transform as"),
        ({"GaussianBlur": 4}, "should be odd"),
        ({"ColorJitter": {"hue": 0.6}}, "within -0.5 to 0.5"),
        ({"ColorJitter": -1}, "rising range"),
        ({"RandomRotation": -5}, "0 or more"),
        ({"RandomAffine": {"degrees": 0, "shear": [1, 2, 3]}}, "1, 2 or 4"),
        ({"RandAugment": {"magnitude": 31}}, "below num_magnitude_bins"),
        ({"RandomChoice": {"transforms": ["ToTensor"], "p": [1, 2]}}, "1 weights"),
        ({"Pad": {"padding": 1, "fill": [1, 2]}}, "one number or three"),
        ({"Pad": {"padding": 1, "fill": {"Mask": 255}}}, "source's `ignore`"),
        ({"Normalize": {"mean": 0.5, "std": 0}}, "above 0"),
        ({"Views": {"count": 2}}, "give `transforms`"),
        ({"factory": "nowhere:build"}, "no module 'nowhere'"),
        ({"factory": "os:getcwd"}, "returned a str"),
        ({"factory": "os:getcwd", "inputs": "pil"}, "Did you mean 'input'"),
    ],
)
def test_mistakes_get_one_message(entry, message):
    with pytest.raises(ServerError, match=message):
        transforms_of(entry)


def test_without_torchvision_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision.transforms", None)
    with pytest.raises(ServerError, match=r"Did you mean 'Resize'.*loader-server\[torchvision\]"):
        transforms_of("Resise")


def test_built_in_transforms_need_no_torch_and_their_recipe_is_stable(tmp_path):
    entries = [
        {"Views": {"transforms": [{"RandomResizedCrop": 8}, {"RandomApply": [{"ColorJitter": 0.4}]}]}},
        *({"TimmRandAugment": "rand"}, "AutoAugment", "RandomPerspective", "RandomPhotometricDistort"),
        *("RandAugment", "ToTensor", {"Normalize": {"mean": 0.5, "std": 0.5}}),
        *({"RandomRotation": 9}, {"Resize": 5}, "RandomErasing"),
    ]
    script = f"""
        import sys, pathlib, numpy as np
        from loader_protocol.hashing import digest
        from loader_server.sample.reader import Decoded
        from loader_server.sample.image import LazyImage
        from loader_server.sample.sample import Sample
        from loader_server.transforms.chain import Chain
        from loader_server.transforms.containers import describe
        from loader_server.transforms.table import parse_transforms

        transforms = parse_transforms({entries}, "", pathlib.Path.cwd())
        chain = Chain(transforms)
        image = LazyImage.of(Decoded(np.zeros((20, 20, 3), np.uint8)))
        views = chain(Sample({{"image": image}}), [0.3] * chain.draws)["image"]
        print(len(views), "torch" in sys.modules, digest(describe(transforms)))
    """
    assert run_python(script, folder=tmp_path).split() == [
        "2",
        "False",
        digest(describe(transforms_of(*entries))),
    ]
