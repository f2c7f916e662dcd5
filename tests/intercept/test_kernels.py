import itertools
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter
from torchvision import tv_tensors
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from loader_server.transforms import tones
from loader_server.transforms.blur import three_boxes
from tests.intercept.stand_ins import installed, run, strides
from tests.kit import picture


def image_from(draw):
    """Smooth, noisy, or black and white, on which filters overshoot the most."""
    height, width, seed = (
        draw.choice([1, 2, 17, 40, 61]),
        draw.choice([1, 3, 24, 53, 64]),
        draw.randrange(999),
    )
    noise = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    image = draw.choice([picture(height, width, seed), *map(Image.fromarray, (noise, noise // 128 * 255))])
    image = image.convert(draw.choice(["RGB"] * 6 + ["L", "L", "RGBA", "P"]))
    image.info["note"] = "kept"
    return image


def any_form(draw, image):
    forms = [
        lambda: image,
        lambda: v1.pil_to_tensor(image),
        lambda: v1.pil_to_tensor(image).contiguous(),
        lambda: v1.pil_to_tensor(image)[:, 1:, 1:],
        lambda: tv_tensors.Image(image),
        lambda: v1.to_tensor(image),
        lambda: v2.to_dtype(v2.to_image(image), torch.float32, scale=True),
        lambda: v1.to_tensor(image) * 4 - 2,
    ]
    return draw.choice(forms)()


def factor(draw):
    return draw.choice([draw.uniform(0, 2)] * 6 + [0, 1, 2, 5, -1, None])


def enhance(draw, image):
    kind = getattr(ImageEnhance, draw.choice(["Brightness", "Color", "Contrast", "Sharpness"]))
    image = image.copy()
    enhancer, meanwhile = kind(image), draw.random()
    if meanwhile < 0.1:
        return enhancer.degenerate
    if meanwhile < 0.2:
        image.paste(0, (0, 0, 9, 9))
    return enhancer.enhance(factor(draw))


def pillow_blur(draw, image):
    radius = draw.choice(
        [draw.uniform(0.1, 2)] * 3 + [draw.uniform(2, 20), 0, 2, (0, 1.5), [3, 1], [1], -1, 50]
    )
    return image.filter(draw.choice([ImageFilter.GaussianBlur(radius)] * 9 + [ImageFilter.SMOOTH]))


def transform(draw, image):
    slope = draw.choice([0, 0.2, draw.uniform(-1, 1)])
    shift = draw.choice([0, 3, 0.5, draw.uniform(-30, 30), draw.uniform(-200, 200)])
    data = draw.choice(
        [(1, slope, shift, 0, 1, 0), [1, 0, 0, slope, 1, shift]] * 3 + [(1, slope, 0, slope, 1, 0)]
    )
    fill = draw.choice([None, 77, "red", (124, 116, 104), (9,), 1.5])
    return image.transform(image.size, Image.AFFINE, data, resample=draw.choice([0, 2, 3, 3]), fillcolor=fill)


def blend(draw, image):
    name = draw.choice(["brightness", "contrast", "saturation"])
    function, form = getattr(draw.choice([v1, v2]), f"adjust_{name}"), any_form(draw, image)
    return function(form, factor(draw)) if draw.random() < 0.5 else function(form, **{f"{name}_factor": 1.4})


def hue(draw, image):
    turn = draw.choice([draw.uniform(-0.5, 0.5)] * 4 + [0, 0.5, -0.5, 0.7])
    return draw.choice([v1, v2]).adjust_hue(any_form(draw, image), hue_factor=turn)


def grey(draw, image):
    return draw.choice([v1, v2]).rgb_to_grayscale(image, draw.choice([1, 3, 3, 2]))


def blur(draw, image):
    size = draw.choice([3, 5, [23, 23], (3, 9), [9, 1], 4, [3]])
    sigma = draw.choice([None, draw.uniform(0.1, 2), [draw.uniform(0.1, 5)], [0.3, 2.0], 0])
    return draw.choice([v1, v2]).gaussian_blur(any_form(draw, image), size, sigma)


def flip(draw, image):
    return draw.choice([v1, v2]).hflip(any_form(draw, image.convert("RGB")))


def resize(draw, image):
    size = draw.choice([[draw.randint(1, 90), draw.randint(1, 90)]] * 4 + [20, list(image.size[::-1])])
    form = any_form(draw, image)
    resize = draw.choice([v1, v2]).resize
    return resize(form, size, antialias=draw.random() < 0.9) if isinstance(form, torch.Tensor) else image


def compared(value):
    """The levels, and everything that must be equal."""
    if isinstance(value, Image.Image):
        return np.array(value, float), (value.mode, value.size, value.info)
    if isinstance(value, torch.Tensor):
        levels = value.numpy().astype(float) * (255 if value.is_floating_point() else 1)
        return levels, (type(value), value.dtype, value.shape, strides(value))
    return np.zeros(0), value


@pytest.mark.parametrize("case", [enhance, pillow_blur, transform, blend, hue, grey, blur, flip, resize])
@installed
def test_a_kernel_is_within_two_levels_under_auto_and_the_same_under_exact(case):
    hits = 0
    for seed in range(200):
        image = image_from(random.Random(-seed))
        theirs, their_draws, _ = run("none", case, random.Random(seed), image)
        their_levels, their_facts = compared(theirs)
        for optimize, bound in ("exact", 0), ("auto", 2):
            ours, draws, sped_up = run(optimize, case, random.Random(seed), image)
            levels, facts = compared(ours)
            assert (facts, draws) == (their_facts, their_draws), (seed, optimize, facts, their_facts)
            assert (off := abs(levels - their_levels).max(initial=0)) <= bound, (seed, optimize, off)
        hits += bool(sped_up - {"ToTensor", "PILToTensor"})
    assert hits >= 10, hits


def test_hue_is_within_a_level_of_pillows_for_any_colour():
    colours = np.random.default_rng(0).integers(256, size=(512, 512, 3), dtype=np.uint8)
    for turn in 0, 0.07, -0.31:
        theirs = np.array(v1.adjust_hue(Image.fromarray(colours), turn), int)
        assert abs(tones.hue(colours, turn) - theirs).max() <= 1


@pytest.mark.parametrize("radius", [0.25, 0.5, 1, 2, 3])
def test_pillows_blur_is_within_two_levels_where_a_pattern_repeats_a_tie(radius):
    draw = np.random.default_rng(0)
    for levels, height, width in itertools.product(
        ([0, 255], range(4), range(256)), (1, 2, 3, 4), (1, 2, 3, 6)
    ):
        pixels = np.tile(draw.choice(levels, (height, width, 3)), (12, 12, 1)).astype(np.uint8)
        theirs = np.array(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius)), int)
        assert abs(three_boxes(pixels, (radius, radius)) - theirs).max() <= 2


@installed
def test_a_whole_factor_is_left_to_torchvision():
    tensor = v1.pil_to_tensor(picture(8, 8))
    assert torch.equal(*(run(optimize, v2.adjust_brightness, tensor, 2)[0] for optimize in ("auto", "none")))
