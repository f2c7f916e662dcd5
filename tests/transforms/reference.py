"""Running transforms on one picture, and comparing them with torchvision."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from loader_client.deliver.collate import samples_of
from loader_protocol.samples import Run
from loader_server.pipeline.flatten import flatten
from loader_server.pipeline.packing import Packer
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Decoded
from loader_server.sample.sample import Sample
from loader_server.transforms.chain import Chain
from loader_server.transforms.containers import count_draws, run
from loader_server.transforms.table import parse_transforms


def transforms_of(*entries, base=Path()):
    return tuple(parse_transforms(list(entries), "transforms", base))


def transform_of(name, **arguments):
    return transforms_of({name: arguments})[0]


def sample_of(image, annotations=None):
    fields = {"image": LazyImage.of(Decoded(np.atleast_3d(np.asarray(image))))}
    return Sample(fields | ({"target": annotations} if annotations else {}))


def draws_for(count, seed=0):
    return np.random.default_rng(seed).random(count).tolist()


def applied(transform, image, draws=None):
    sample = sample_of(image)
    transform(sample, draws_for(transform.draws) if draws is None else draws)
    return sample.image.pixels()


def annotated(entries, image, annotations, seed=0, base=Path()):
    sample, transforms = sample_of(image, annotations), transforms_of(*entries, base=base)
    run(transforms, sample, draws_for(count_draws(transforms), seed))
    return sample


def delivered(entries, image, seed=0, base=Path()):
    """What a trainer would get."""
    chain, packer = Chain(transforms_of(*entries, base=base)), Packer(memoryview(bytearray()))
    packer.pack([flatten(chain(sample_of(image), draws_for(chain.draws, seed))["image"])])
    [made] = packer.runs
    return samples_of([Run(1, made.layout, list(map(memoryview, made.arrays)), made.values)], None)()[0]


def twin(name, **arguments):
    """torchvision's transform for the same name and arguments."""
    if "interpolation" in arguments:
        arguments["interpolation"] = v2.InterpolationMode(arguments["interpolation"])
    if "policy" in arguments:
        arguments["policy"] = v2.AutoAugmentPolicy(arguments["policy"])
    if "dtype" in arguments:
        arguments["dtype"] = getattr(torch, arguments["dtype"])
    if "transforms" in arguments:
        arguments["transforms"] = twins(arguments["transforms"]).transforms
    return getattr(v2, name)(**arguments)


def twins(entries):
    pairs = [(entry, {}) if isinstance(entry, str) else next(iter(entry.items())) for entry in entries]
    return v2.Compose([twin(name, **arguments) for name, arguments in pairs])


def timm_twin(policy, **arguments):
    timm = pytest.importorskip("timm.data")
    return timm.create_transform(is_training=True, auto_augment=policy, **arguments).transforms[2]


def difference(ours, theirs):
    ours, theirs = np.atleast_3d(np.asarray(ours, float)), np.atleast_3d(np.asarray(theirs, float))
    assert ours.shape == theirs.shape
    return np.abs(ours - theirs)


def assert_same_distribution(ours, theirs):
    """A Kolmogorov-Smirnov test of each column, which equal distributions fail once in 10,000 times."""
    ours, theirs = (np.array(rows, float).reshape(len(rows), -1).round(5) for rows in (ours, theirs))
    limit = 2.23 * np.sqrt(1 / len(ours) + 1 / len(theirs))
    for column, (a, b) in enumerate(zip(np.sort(ours.T), np.sort(theirs.T), strict=True)):
        both = np.concatenate([a, b])
        gap = np.abs(np.searchsorted(a, both, "right") / len(a) - np.searchsorted(b, both, "right") / len(b))
        assert gap.max() < limit, f"column {column}: means {a.mean()} and {b.mean()}"
