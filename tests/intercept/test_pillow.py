import copy
import gc
import io
import os
import pickle
import random
import threading
import zipfile
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageDraw, ImageFile, ImageFilter, ImageOps
from torchvision import transforms
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2

from loader_protocol.report import CacheReport
from loader_server.intercept.image import as_lazy, from_lazy, pending_of
from loader_server.runtime.inputs.reads import Reads
from tests.intercept.stand_ins import installed, new_cache, optimized, outcome, settle, write_files
from tests.kit import encoded, picture

MODES = ["RGB", "RGB", "L", "RGBA", "P", "LA", "1", "CMYK", "I", "F", "HSV", "nonsense", None]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    path = tmp_path_factory.mktemp("photo") / "photo.jpg"
    picture(240, 320).save(path)
    settle()
    return path


def facts(image):
    kind = type(image), image.mode, image.size, image.format, getattr(image, "filename", None)
    return *kind, repr(image.info), getattr(image, "fp", None) is None


def contents(image):
    return image.tobytes(), image.getpalette(), image.palette and image.palette.tobytes(), facts(image)


def box(draw, image):
    width, height = image.size
    left, top = draw.randint(0, width // 2), draw.randint(0, height // 2)
    inner = left, top, draw.randint(left, width), draw.randint(top, height)
    odd = [(0, 0, width, height), (-2, 1, 9, 70), (5, 5, 2, 9), (0.5, 1.5, 7.5, 8.2), (1, 2), None]
    return draw.choice([inner, inner, list(inner), (left, 0, width - left, height), draw.choice(odd)])


def size(draw):
    return draw.choice(
        [(20, 16), (20, 16), [31, 40], (draw.randint(1, 70), draw.randint(1, 70)), (0, 3), (2.0, 3)]
    )


def use_access(image):
    access = image.load()
    if image.format != "WEBP":  # Pillow 13 refuses to write to one, and earlier ones do not.
        access[0, 0] = access[image.width - 1, 0]
    return access[0, 0]


def leave(image):
    with image:
        pass


STEPS = [
    *[lambda d, i: i.crop(box(d, i))] * 4,
    *[lambda d, i: i.resize(size(d), d.choice([0, 1, 2, 3, 4, 5, None, 99]))] * 4,
    *[lambda d, i: i.transpose(d.randint(0, 7))] * 3,
    *[lambda d, i: i.convert(d.choice(MODES))] * 3,
    lambda d, i: i.convert(mode="RGB"),
    lambda d, i: i.resize(size(d), box=(1, 1, 5, 6)),
    lambda d, i: i.resize(size=(9, 7), reducing_gap=2),
    lambda d, i: i.copy(),
    lambda d, i: copy.copy(i),
    lambda d, i: copy.deepcopy(i),
    lambda d, i: pickle.loads(pickle.dumps(i)),
    lambda d, i: ImageOps.exif_transpose(i, in_place=d.random() < 0.3),
    lambda d, i: ImageOps.expand(i, 2),
    lambda d, i: i.rotate(d.choice([90, 180, 20]), expand=True),
    lambda d, i: i.filter(ImageFilter.BLUR),
    lambda d, i: i.point(lambda value: value * 0.5),
    lambda d, i: i.split()[-1],
    lambda d, i: i.load() is None,
    lambda d, i: use_access(i),
    lambda d, i: i.thumbnail((20, 20)),
    lambda d, i: i.draft(d.choice(["L", None]), (20, 20)),
    lambda d, i: i.seek(d.randint(0, 1)),
    lambda d, i: i.verify(),
    lambda d, i: i.putalpha(7),
    lambda d, i: i.putpalette(bytes(range(255, 0, -1))),
    lambda d, i: i.apply_transparency(),
    lambda d, i: i.paste(i.crop((0, 0, 4, 4)), (2, 2)),
    lambda d, i: ImageDraw.Draw(i).line((0, 0, 9, 9), 1),
    lambda d, i: i.info.update(note=1),
    lambda d, i: dict(i.getexif()),
    lambda d, i: getattr(i, "text", None),
    lambda d, i: i.getpixel((0, 0)),
    lambda d, i: i == i.copy(),
    lambda d, i: (np.array(i).shape, np.asarray(i).dtype, np.asarray(i).ndim and np.asarray(i).tobytes()),
    lambda d, i: i.tobytes("raw", "BGR"),
    lambda d, i: encoded(i, "PNG"),
    lambda d, i: leave(i) if d.random() < 0.7 else i.close(),
]


def run_chain(path, seed):
    """All that a program could see. Steps also go back to earlier images, which later ones must not change."""
    draw = random.Random(seed)
    with open(path, "rb") as file:
        source = draw.choice([path, str(path), file, io.BytesIO(path.read_bytes())])
        if not isinstance(image := outcome(Image.open, source), Image.Image):
            return [image]
        images, seen = [image], []
        for _ in range(draw.randint(1, 6)):
            image = images[-1] if draw.random() < 0.8 else draw.choice(images)
            result = outcome(draw.choice(STEPS), draw, image)
            if isinstance(result, Image.Image):
                images.append(result)
            seen += [facts(image), facts(result) if isinstance(result, Image.Image) else result]
            if draw.random() < 0.1:
                file.close()
    return seen + [outcome(contents, image) for image in images]


@pytest.mark.parametrize("lenient", [False, True])
@installed
def test_random_chains_of_methods_behave_as_on_real_images(files, lenient):
    ImageFile.LOAD_TRUNCATED_IMAGES = lenient
    cache, counts = new_cache(), CacheReport()
    for seed in range(lenient, int(os.environ.get("CHAINS", 800)), 2):
        path = files[seed // 2 % len(files)]
        expected = run_chain(path, seed)
        for each in (None, cache, cache):
            with optimized("exact", each, counts):
                got = run_chain(path, seed)
            assert got == expected, (path.name, seed, [p for p in zip(got, expected) if p[0] != p[1]][:1])  # noqa: B905
        with optimized("auto"):
            expected = run_chain(path, seed)
        with optimized("auto", cache):
            assert run_chain(path, seed) == expected, (path.name, seed)
    assert counts.hits > 100


@installed
def test_every_file_gives_pillows_bytes_cold_and_cached(files):
    def load(path):
        with Image.open(path) as image:
            return contents(image.convert("RGB")), contents(image)

    cache, cached = new_cache(), set()
    for path in files:
        expected, counts = outcome(load, path), CacheReport()
        with optimized("exact", cache):
            assert outcome(load, path) == expected
        with optimized("exact", cache, counts):
            assert outcome(load, path) == expected
        if counts.hits and not counts.misses:
            cached.add(path.name)
    assert cached >= {"L.jpg", "CMYK.jpg", "progressive.jpg", "two.mpo", "P4.png", "late.png", "RGBA.webp"}


@installed
def test_damage_anywhere_in_a_file_shows_as_in_pillow():
    def load(data, region):
        image = Image.open(io.BytesIO(data)).convert("RGB")
        return outcome(lambda: image.crop(region).tobytes()), "after the load"

    draw, cache, image = random.Random(0), new_cache(), picture(64, 80)
    sound = [
        encoded(image),
        encoded(image, restart_marker_blocks=3),
        encoded(image, "PNG"),
        encoded(image, "WEBP"),
    ]
    for trial in range(int(os.environ.get("CHAINS", 450))):
        data = bytearray(sound[trial % 4])
        at = draw.randrange(len(data))
        data[at : at + draw.choice([1, 1, 40])] = draw.choice([b"\xff", b"", draw.randbytes(2)])
        region = draw.randrange(40), draw.randrange(40), 60, 60
        Image.MAX_IMAGE_PIXELS = 100_000
        expected = outcome(load, data, region)
        for each in (None, cache, cache):
            with optimized("exact", each):
                assert outcome(load, data, region) == expected, trial


@installed
def test_resizing_stays_within_two_levels_and_nearest_is_exact():
    draw = np.random.default_rng(0)
    for trial in range(400):
        rows, columns, height, width = draw.integers(1, draw.choice([30, 300], 4)).tolist()
        image = Image.fromarray(draw.integers(0, 2, (rows, columns, 3), np.uint8) * 255)
        image, method = image.convert(["RGB", "L", "P"][trial % 3]), trial % 4
        expected = np.asarray(image.resize((width, height), method), int)
        with optimized("auto"):
            error = np.abs(np.asarray(image.resize((width, height), method)) - expected).max()
        assert error <= (2 if method and image.mode != "P" else 0), (trial, image.size, width, height)


@installed
def test_the_usual_steps_make_no_buffer_and_decode_once(photo):
    cache, counts = new_cache(), CacheReport()
    for left in range(3):
        with optimized("auto", cache, counts), Image.open(photo) as opened:
            image = ImageOps.exif_transpose(opened).convert("RGB").crop((left, 9, 200, 200))
            image = image.resize((64, 64)).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            assert np.array(image).shape == (64, 64, 3)
            assert pending_of(opened) and pending_of(image)
    assert (counts.misses, counts.hits) == (1, 2)


@installed
def test_a_fixed_resize_is_kept_in_place_of_the_photo_and_random_ones_are_not(photo):
    cache, counts = new_cache(), CacheReport()
    with optimized("exact", cache, counts):
        for _ in range(3):
            Image.open(photo).convert("RGB").resize((80, 60)).crop((5, 5, 50, 50)).tobytes()
        assert counts.misses == 1
        assert 80 * 60 * 3 <= cache.memory.used < 320 * 240
        for side in range(100, 200):
            Image.open(photo).resize((side + 20, side)).tobytes()
        assert cache.memory.used < 3 * (320 * 240 + 5 * 130 * 110)


@installed
def test_memory_that_is_given_back_changes_nothing(photo):
    expected = Image.open(photo).tobytes()
    for during_the_read in (False, True):
        cache = new_cache()
        with optimized("exact", cache):
            Image.open(photo).tobytes()
            image = Image.open(photo).convert("RGB")
            held = as_lazy(image).pixels()
            find = cache.find

            def find_and_lose(*args, find=find, cache=cache):
                found = find(*args)
                cache.memory.set_limit(0)
                return found

            if during_the_read:
                cache.find = find_and_lose
            else:
                cache.memory.set_limit(0)
            assert image.tobytes() == held.tobytes() == expected


@installed
def test_image_folders_loader_gives_the_same_image_and_says_that_it_read_the_file(files):
    def load(path):
        image = pil_loader(str(path))
        return facts(image), image.tobytes()

    cache = new_cache()
    for path in [*files, files[0].parent, files[0].with_name("missing.jpg")]:
        expected = outcome(load, path)
        with optimized("exact", cache):
            assert [outcome(load, path) for _ in range(3)] == [expected] * 3, path
    path = files[0].with_name("edited.jpg")
    for seed in range(2):
        path.write_bytes(encoded(picture(40, 40, seed)))
        settle()
        expected, reads = load(path), Reads()
        with optimized("exact", cache):
            assert load(path) == expected
            with reads.tracking():
                assert load(path) == expected
            with mock.patch.object(Image, "open", side_effect=KeyError), pytest.raises(KeyError):
                load(path)
        assert reads.latest == str(path)


@installed
def test_a_changed_file_is_decoded_again(tmp_path):
    path, cache = tmp_path / "a.png", new_cache()
    for level in range(4):
        Image.new("L", (40, 40), level).save(path, compress_level=0)
        if level < 2:
            settle()
        with optimized("exact", cache):
            assert Image.open(path).getpixel((0, 0)) == level


@installed
def test_what_was_just_encoded_is_not_kept():
    cache = new_cache()
    with optimized("exact", cache):
        Image.open(io.BytesIO(encoded(picture(40, 40)))).tobytes()
    assert cache.memory.used == 0


@installed
def test_small_images_are_left_to_pillow_and_large_ones_among_them_are_kept(photo):
    small, cache, counts = encoded(picture(32, 32)), new_cache(), CacheReport()
    expected = Image.open(photo).tobytes()
    with optimized("exact", cache, counts):
        for _ in range(3):
            assert not pending_of(Image.open(io.BytesIO(small)).convert("RGB"))
            assert Image.open(photo).tobytes() == expected
    assert (counts.misses, counts.hits) == (1, 2)


@installed
def test_a_webp_has_the_pixels_that_it_had_when_it_was_opened():
    files = [encoded(picture(40, 40, seed), "WEBP") for seed in range(2)]
    expected, cache = Image.open(io.BytesIO(files[0])).tobytes(), new_cache()
    for _ in range(2):
        with optimized("exact", cache), io.BytesIO(files[0]) as file:
            image = Image.open(file)
            file.seek(0), file.write(files[1])
            assert pending_of(image.convert("RGB")) and image.tobytes() == expected


@installed
def test_a_member_of_an_archive_is_known_by_its_bytes(photo, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(photo, "a.jpg")
    cache, counts, expected = new_cache(), CacheReport(), Image.open(photo).tobytes()
    with optimized("exact", cache, counts), zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert [Image.open(archive.open("a.jpg")).tobytes() for _ in range(2)] == [expected] * 2
    assert counts.hits == 1


@installed
def test_kept_images_hold_no_descriptor(photo):
    cache = new_cache()
    gc.collect()
    before = psutil.Process().num_fds()
    with optimized("auto", cache):
        images = [Image.open(photo) for _ in range(5)]
        images += [image.convert("RGB") for image in images]
    assert psutil.Process().num_fds() == before


@installed
def test_pillows_limit_on_pixels_holds_for_the_users_code(photo):
    assert Image.MAX_IMAGE_PIXELS
    with optimized("auto", new_cache()):
        image = Image.open(photo).convert("RGB")
        Image.MAX_IMAGE_PIXELS = 100
        with pytest.raises(Image.DecompressionBombError):
            Image.open(photo)
        with pytest.raises(Image.DecompressionBombError):
            image.crop((0, 0, 50, 50))


@installed
def test_threads_may_share_the_stand_ins(photo):
    def load(top):
        return Image.open(photo).crop((3, top, 200, 230)).resize((50, 50)).tobytes()

    with optimized("auto"):
        expected, got = {top: load(top) for top in range(40)}, {}
        threads = [threading.Thread(target=lambda top=top: got.update({top: load(top)})) for top in expected]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert got == expected


@installed
def test_an_image_goes_to_the_kernels_and_back(photo):
    expected = Image.open(photo).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    with optimized("auto", new_cache()):
        image = Image.open(photo)
        assert from_lazy(as_lazy(image).flip(horizontal=True), image) == expected
        assert as_lazy(image.convert("P")) is None


@installed
def test_the_random_crop_gives_torchvisions_pixels_and_draws():
    draw = random.Random(0)
    for seed in range(400):
        image = Image.effect_noise((draw.randint(1, 90), draw.randint(1, 90)), 80)
        library = draw.choice([transforms, v2])
        flip = library.RandomHorizontalFlip(draw.choice([0.5, 0.3]))
        crop = library.RandomResizedCrop(
            draw.choice([8, (5, 9)]),
            draw.choice([(0.08, 1.0), (0.9, 1), [1, 1]]),
            draw.choice([(3 / 4, 4 / 3), (1, 1), [2, 3.0]]),
            draw.choice([0, 3, transforms.InterpolationMode.BILINEAR]),
        )
        results = []
        for optimize in ("none", "exact"):
            torch.default_generator.manual_seed(seed)
            with optimized(optimize):
                results.append((outcome(crop, flip(image)), torch.rand(1).item()))
        assert results[0] == results[1], seed
