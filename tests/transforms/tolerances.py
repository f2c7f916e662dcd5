"""Each row of the table in docs/transforms.md. `python -m tests.transforms.tolerances FOLDER` measures them."""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from PIL import Image
from torchvision.transforms import v2

from loader_server.transforms.policies import BLENDS, MOVES, OPERATIONS
from loader_server.transforms.timm_policy import USUAL
from tests.transforms.reference import applied, difference, sample_of, timm_twin, transform_of, twin

F = v2.functional


class Row(NamedTuple):
    pairs: Callable
    """From a Pillow image and a generator to pairs of our pixels and torchvision's."""
    levels: int
    mean: float
    share: float = 0
    """Of pixels that may be off by more than `levels`."""


def fixed(*cases):
    def pairs(image, random):
        for name, arguments in cases:
            yield applied(transform_of(name, **arguments), image), twin(name, **arguments)(image)

    return pairs


def resizing(*kinds):
    def pairs(image, random):
        for kind in kinds:
            yield from fixed(*(("Resize", {"size": s, "interpolation": kind}) for s in (97, [300, 41])))(
                image, None
            )
            transform = transform_of("RandomResizedCrop", size=[120, 160], interpolation=kind)
            draws = random.random(transform.draws).tolist()
            window = transform.window(image.height, image.width, draws)
            yield (
                applied(transform, image, draws),
                F.resized_crop(image, *window, [120, 160], v2.InterpolationMode(kind)),
            )

    return pairs


def validation(image, random):
    sample = sample_of(image)
    transform_of("Resize", size=256)(sample, ())
    transform_of("CenterCrop", size=224)(sample, ())
    yield sample.image.pixels(), F.center_crop(F.resize(image, 256), 224)


def aliased(image, random):
    for kind in "bilinear", "bicubic":
        arguments = {"size": [90, 131], "interpolation": kind, "antialias": False}
        theirs = twin("Resize", **arguments)(F.pil_to_tensor(image).float()).clamp(0, 255).round()
        yield applied(transform_of("Resize", **arguments), image), theirs.permute(1, 2, 0)


def jitter(*names):
    def pairs(image, random):
        for _ in range(3):
            values = {n: random.uniform(-0.5, 0.5) if n == "hue" else random.uniform(0.2, 1.8) for n in names}
            order = random.integers(24)
            transform = transform_of(
                "ColorJitter", **{name: [value, value] for name, value in values.items()}
            )
            factors = {f"{n}_factor": values.get(n) for n in ("brightness", "contrast", "saturation", "hue")}
            factors["fn_idx"] = list(itertools.permutations(range(4)))[order]
            yield (
                applied(transform, image, [0, 0, 0, 0, (order + 0.5) / 24]),
                v2.ColorJitter().transform(image, factors),
            )

    return pairs


def blur(image, random):
    for size, most in (23, 0.5), (23, 2), ([3, 9], 5):
        yield from fixed(("GaussianBlur", {"kernel_size": size, "sigma": random.uniform(0.1, most)}))(
            image, None
        )


def warping(kind):
    def pairs(image, random):
        angle, scale, across, down = (
            2 * [x] for x in random.uniform((-180, 0.5, -30, -30), (180, 2, 30, 30)).tolist()
        )
        common = {"degrees": angle, "interpolation": kind}
        return fixed(
            ("RandomRotation", common),
            ("RandomRotation", {**common, "expand": True, "fill": [9, 99, 199][: len(image.getbands())]}),
            ("RandomRotation", {**common, "center": [30, 20], "fill": 77}),
            ("RandomAffine", {**common, "scale": scale, "shear": across + down}),
            ("RandomAffine", {**common, "shear": across, "center": [40, 10], "fill": 255}),
        )(image, None)

    return pairs


def operations(*names):
    def pairs(image, random):
        for policy, name in itertools.product(("RandAugment", "TrivialAugmentWide"), names):
            theirs, magnitude, sign = twin(policy), int(random.integers(31)), random.random()
            bins, signed = theirs._AUGMENTATION_SPACE[name]
            amounts = bins(31, image.height, image.width)
            amount = (
                0.0 if amounts is None else float(amounts[magnitude]) * (-1 if signed and sign < 0.5 else 1)
            )
            # A threshold or shift that should be whole is a hair off in float32, either way, by the CPU.
            if name == "Solarize":
                amount -= 1e-6
            elif name.startswith("Translate"):
                amount = round(amount, 4)
            transform = transform_of(
                policy, **({"num_ops": 1, "magnitude": magnitude} if policy == "RandAugment" else {})
            )
            draws = [(OPERATIONS.index(name) + 0.5) / len(OPERATIONS), sign, (magnitude + 0.5) / 31]
            yield (
                applied(transform, image, draws[: transform.draws]),
                theirs._apply_image_or_video_transform(
                    image, name, amount, theirs.interpolation, theirs._fill
                ),
            )

    return pairs


def timm_operations(kind, *names):
    def pairs(image, random):
        for name in names:
            policy = f"rand-n1-p1-m{random.integers(1, 13)}-mmax12-inc{random.integers(2)}"
            if name not in USUAL:
                policy += "-t3a"
            [theirs] = (op for op in timm_twin(policy, interpolation=kind).ops if plain_name(op) == name)
            theirs.kwargs["fillcolor"] = theirs.kwargs["fillcolor"][: len(image.getbands())]
            transform, sign = (
                transform_of("TimmRandAugment", policy=policy, interpolation=kind),
                random.random(),
            )
            with (
                mock.patch.object(type(transform), "_names", return_value=[name]),
                mock.patch("random.random", return_value=1 - sign),
            ):
                # A positive shift goes left in timm. Either sign is as likely.
                draws = [0, 0, 0, 1 - sign if name.startswith("Translate") else sign, 0]
                pair = applied(transform, image, draws), theirs(image)
            yield pair

    return pairs


def plain_name(operation):
    return operation.name.removesuffix("Increasing").removesuffix("Rel")


def perspective(kind):
    def pairs(image, random):
        for fill in 0, [9, 99, 199][: len(image.getbands())]:
            transform = transform_of("RandomPerspective", p=1, interpolation=kind, fill=fill)
            draws = random.random(transform.draws).tolist()
            before, after = transform.corners(image.height, image.width, draws[1:])
            theirs = F.perspective(image, before.tolist(), after.tolist(), v2.InterpolationMode(kind), fill)
            yield applied(transform, image, draws), theirs

    return pairs


def photometric(image, random):
    values = dict(
        zip(
            ("brightness", "contrast", "saturation", "hue"),
            random.uniform((0.8, 0.5, 0.5, -0.05), (1.2, 1.5, 1.5, 0.05)),
            strict=True,
        )
    )
    transform = transform_of("RandomPhotometricDistort", p=1, **{name: [v, v] for name, v in values.items()})
    for first in False, True:
        factors = {f"{name}_factor": value for name, value in values.items()} | {"contrast_before": first}
        factors["channel_permutation"] = [1, 2, 0] if image.mode == "RGB" else None
        ours = applied(transform, image, [0] * 8 + [0.9 - first * 0.9, 0, 3.5 / 6])
        yield ours, v2.RandomPhotometricDistort().transform(image, factors)


EXACT = fixed(
    ("RandomHorizontalFlip", {"p": 1}),
    ("RandomVerticalFlip", {"p": 1}),
    ("CenterCrop", {"size": [33, 901]}),
    ("Pad", {"padding": [1, 2, 3, 4], "fill": 7}),
    ("RandomSolarize", {"threshold": 128, "p": 1}),
)
TABLES = fixed(
    ("RandomAutocontrast", {"p": 1}), ("RandomEqualize", {"p": 1}), ("RandomPosterize", {"bits": 3, "p": 1})
)
SHARPER = fixed(*(("RandomAdjustSharpness", {"sharpness_factor": factor, "p": 1}) for factor in (0, 0.4, 2)))
SCALING = fixed(
    ("ScaleJitter", {"target_size": [130, 90], "scale_range": [0.77, 0.77]}),
    ("RandomShortestSize", {"min_size": 111, "max_size": 140}),
)
GREY = fixed(("Grayscale", {}), ("Grayscale", {"num_output_channels": 3}), ("RandomGrayscale", {"p": 1}))

ROWS = {
    "Crops, Pad, flips, RandomSolarize": Row(EXACT, 0, 0),
    "Resize(256), then CenterCrop(224)": Row(validation, 2, 0.3),
    "Resize, RandomResizedCrop: bilinear": Row(resizing("bilinear"), 2, 0.3),
    "Resize, RandomResizedCrop: bicubic, lanczos": Row(resizing("bicubic", "lanczos"), 2, 0.3, 0.01),
    "Resize, RandomResizedCrop: nearest, box, hamming": Row(
        resizing("nearest", "nearest-exact", "box", "hamming"), 0, 0
    ),
    "ScaleJitter, RandomShortestSize": Row(SCALING, 2, 0.3),
    "Resize with antialias: false, against tensors": Row(aliased, 1, 0.2),
    "Grayscale, RandomGrayscale": Row(GREY, 1, 0.01),
    "ColorJitter: brightness, contrast, saturation": Row(
        jitter("brightness", "contrast", "saturation"), 4, 0.05
    ),
    "ColorJitter: hue": Row(jitter("hue"), 1, 0.01),
    "ColorJitter: all four": Row(jitter("brightness", "contrast", "saturation", "hue"), 7, 0.2, 0.002),
    "RandomPhotometricDistort": Row(photometric, 7, 0.2, 0.002),
    "RandomAutocontrast, RandomEqualize, RandomPosterize": Row(TABLES, 1, 0.02),
    "RandomAdjustSharpness": Row(SHARPER, 1, 0.1),
    "GaussianBlur": Row(blur, 1, 0.05),
    "RandomRotation, RandomAffine: nearest": Row(warping("nearest"), 0, 0.2, 0.01),
    "RandomRotation, RandomAffine: bilinear": Row(warping("bilinear"), 1, 0.6, 0.001),
    "RandomRotation, RandomAffine: bicubic": Row(warping("bicubic"), 8, 1.5, 0.005),
    "RandomPerspective: nearest": Row(perspective("nearest"), 0, 0.2, 0.01),
    "RandomPerspective: bilinear": Row(perspective("bilinear"), 1, 0.6, 0.001),
    "RandomPerspective: bicubic": Row(perspective("bicubic"), 8, 1.5, 0.005),
    "torchvision's policies: shear, shift, turn": Row(operations(*MOVES), 0, 0.2, 0.01),
    "torchvision's policies: blends": Row(operations(*BLENDS), 1, 0.1),
    "torchvision's policies: the others": Row(operations("Identity", *OPERATIONS[10:]), 1, 0.02),
    "TimmRandAugment: shear, shift, turn; bilinear": Row(timm_operations("bilinear", *MOVES), 1, 0.6, 0.001),
    "TimmRandAugment: shear, shift; bicubic": Row(timm_operations("bicubic", *MOVES[:4]), 2, 0.2, 0.005),
    "TimmRandAugment: turn; bicubic": Row(timm_operations("bicubic", "Rotate"), 8, 1.5, 0.005),
    "TimmRandAugment: blends, blur": Row(
        timm_operations("bilinear", *BLENDS, "Desaturate", "GaussianBlur"), 2, 0.1
    ),
    "TimmRandAugment: the others": Row(timm_operations("bilinear", *USUAL[9:]), 1, 0.02),
}


def measure(row, images):
    """The largest difference, the mean one, and the share of pixels off by more than the row's levels."""
    random, worst, means, shares = np.random.default_rng(0), 0, [], []
    for image in images:
        for ours, theirs in row.pairs(image, random):
            off = difference(ours, theirs)
            worst = max(worst, off.max())
            means.append(off.mean())
            shares.append((off > row.levels).any(2).mean())
    return worst, np.mean(means), np.mean(shares)


if __name__ == "__main__":
    photos = [Image.open(path).convert("RGB") for path in sorted(Path(sys.argv[1]).iterdir())[::10]]
    for title, row in ROWS.items():
        worst, mean, share = measure(row, photos)
        print(f"| {title} | {row.levels} | {share:.3%} | {worst:.0f} | {mean:.3f} |", flush=True)
