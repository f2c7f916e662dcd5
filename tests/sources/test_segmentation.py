import shutil

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from loader_client import RemoteDataset
from loader_server.errors import ServerError
from tests.kit import AUGMENT, REAL_DATA, InProcess, needs_real_data, one_dataset, picture
from tests.transforms.reference import twins

VALUES = np.arange(12 * 16).reshape(12, 16).astype(np.uint8) % 3
COLOURS = np.array([[0, 0, 0], [128, 0, 0], [224, 224, 192]], np.uint8)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def palette(values):
    image = Image.fromarray(values)
    image.putpalette(COLOURS.tobytes())
    return image


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return {"exif": exif}


def dataset(root, transforms=(), exif="apply", **keys):
    folders = {"images": str(root / "images"), "masks": str(root / "masks")}
    return {"source": {"type": "segmentation", **folders, **keys}, "transforms": transforms, "exif": exif}


def pair(root, mask=VALUES, stem="a", extension="png"):
    save(root / "images" / f"{stem}.jpg", picture(12, 16))
    save(root / "masks" / f"{stem}.{extension}", mask)


def mask_of(root, **keys):
    [(_, mask)] = InProcess(dataset(root, **keys)).samples()
    assert mask.dtype == torch.int64
    return mask.numpy()


@pytest.mark.parametrize(
    ("file", "extension", "expected"),
    [
        (VALUES, "png", VALUES),
        (palette(VALUES), "PNG", VALUES),
        (palette(VALUES), "bmp", VALUES),
        (VALUES == 1, "png", VALUES == 1),
        (VALUES * np.uint16(1000), "png", VALUES * np.uint16(1000)),
        (VALUES.astype(np.int32) - 1, "tif", VALUES.astype(int) - 1),
        (VALUES.astype(np.float32), "tif", VALUES),
        (np.dstack([VALUES] * 3), "png", VALUES),
        (Image.fromarray(VALUES).convert("RGBA"), "png", VALUES),
    ],
)
def test_masks_keep_their_numbers(file, extension, expected, tmp_path):
    pair(tmp_path, file, extension=extension)
    assert np.array_equal(mask_of(tmp_path), expected)


@pytest.mark.parametrize(
    ("file", "keys", "expected"),
    [
        (np.uint8([0, 255, 255])[VALUES], {"label_map": {255: 1}}, [0, 1, 1]),
        (np.uint8([0, 255, 255])[VALUES], {"label_map": {255: "ignore"}, "ignore": -100}, [0, -100, -100]),
        (np.uint8([0, 7, 8])[VALUES], {"label_map": {7: 0, "8": 1, "others": "ignore"}}, [255, 0, 1]),
        (np.uint8([0, 7, 255])[VALUES], {"label_map": {7: 300}}, [0, 300, 255]),
        (VALUES, {"label_map": {2: 1, "others": "keep"}}, [0, 1, 1]),
        (VALUES, {"label_map": {1: 9, "0-2": 4}}, [4, 9, 4]),
        (
            COLOURS[VALUES],
            {"label_map": {"#000000": 0, "128, 0, 0": 5, (224, 224, 192): "ignore"}},
            [0, 5, 255],
        ),
        (palette(VALUES), {"label_map": {"#E0E0C0": 1, "others": 0}}, [0, 0, 1]),
    ],
)
def test_label_map(file, keys, expected, tmp_path):
    pair(tmp_path, file)
    assert np.array_equal(mask_of(tmp_path, **keys), np.array(expected)[VALUES])


@pytest.mark.parametrize(
    ("file", "keys", "message"),
    [
        (COLOURS[VALUES], {}, r"a.png holds colours.*#800000"),
        (np.uint8([0, 255, 0])[VALUES], {}, "only 0 and 255"),
        (np.dstack([np.uint8([0, 255, 0])[VALUES]] * 3), {}, "only 0 and 255"),
        (np.dstack([VALUES * 0, VALUES]), {}, "alpha channel"),
        (VALUES, {"label_map": {1: 0, 2: 1}}, "value 0, which label_map does not list"),
        (COLOURS[VALUES], {"label_map": {"#000000": 0, "#800000": 1}}, 'colour "#e0e0c0"'),
        (VALUES, {"label_map": {"red": 1}}, "should be a number"),
        (VALUES, {"label_map": {1: "cat"}}, "should become a class number"),
        (VALUES, {"label_map": {1: 1, "#000000": 0}}, "not both"),
        (VALUES, {"label_map": {"0,0,0": 1, "#000000": 0}}, "listed twice"),
        (VALUES, {"mask_suffix": "_gt"}, "no masks whose names end in '_gt'"),
        (VALUES, {"split": "absent.txt"}, "cannot read .*absent.txt"),
    ],
)
def test_unclear_masks_are_refused_at_the_start(file, keys, message, tmp_path):
    pair(tmp_path, file)
    with pytest.raises(ServerError, match=message):
        InProcess(dataset(tmp_path, **keys))


def test_the_whole_set_decides_whether_masks_are_binary(tmp_path):
    for number in range(40):
        pair(tmp_path, np.uint8([0, 255 * (number == 17), 0])[VALUES], number)
    with pytest.raises(ServerError, match="only 0 and 255"):
        InProcess(dataset(tmp_path))
    pair(tmp_path, VALUES, 23)
    assert InProcess(dataset(tmp_path)).source.size == 40


def test_jpeg_masks_need_ranges(tmp_path):
    halves = np.repeat(np.uint8([[0, 255]] * 12), 8, 1)
    pair(tmp_path, halves, extension="jpg")
    with pytest.raises(ServerError, match="is a JPEG"):
        mask_of(tmp_path)
    assert np.array_equal(mask_of(tmp_path, label_map={"0-127": 0, "128-255": 1}), halves // 255)


def stems_served(root, **keys):
    """Each mask holds its own number, which its image's name holds too."""
    served = InProcess(dataset(root, **keys))
    return [
        (served.source.name(n).rpartition("/")[2], int(m[0, 0])) for n, (_, m) in enumerate(served.samples())
    ]


def test_cityscapes_layout(tmp_path):
    for number, city in enumerate(["aachen", "ulm"]):
        save(tmp_path / f"images/{city}/{number}_leftImg8bit.png", picture(12, 16))
        save(tmp_path / f"masks/{city}/{number}_gtFine_labelIds.png", VALUES + number)
        save(tmp_path / f"masks/{city}/{number}_gtFine_color.png", COLOURS[VALUES])
    found = stems_served(tmp_path, image_suffix="_leftImg8bit", mask_suffix="_gtFine_labelIds.png")
    assert found == [("0_leftImg8bit.png", 0), ("1_leftImg8bit.png", 1)]


@pytest.mark.parametrize(("folder", "suffix"), [("", "_mask"), ("", ".png"), ("/labels", "")])
def test_masks_among_the_images(folder, suffix, tmp_path):
    for number in range(2):
        save(tmp_path / f"images/{number}.jpg", picture(12, 16))
        save(tmp_path / f"images{folder}/{number}{suffix.removesuffix('.png')}.png", VALUES + number)
    found = stems_served(tmp_path, masks=f"{tmp_path}/images{folder}", mask_suffix=suffix)
    assert found == [("0.jpg", 0), ("1.jpg", 1)]


def test_a_split_file_as_people_save_it(tmp_path):
    for number in range(4):
        pair(tmp_path, VALUES + number, f"v1.{number} x")
    save(tmp_path / "images/unlabelled.jpg", picture(12, 16))
    with pytest.raises(ServerError, match=r"unlabelled.jpg has no mask.*`split`"):
        InProcess(dataset(tmp_path))
    split = tmp_path / "train.txt"
    split.write_bytes("\ufeffv1.2 x \r\n\r\nimages\\v1.0 x.jpg\r\nv1.3 x".encode())
    assert stems_served(tmp_path, split=str(split)) == [
        ("v1.2 x.jpg", 2),
        ("v1.0 x.jpg", 0),
        ("v1.3 x.jpg", 3),
    ]
    split.write_text("v1.2 x\nmissing\n")
    with pytest.raises(ServerError, match=r"line 2 of .*train.txt names 'missing'"):
        InProcess(dataset(tmp_path, split=str(split)))


@pytest.mark.parametrize("extra", ["images/a.png", "masks/a.bmp", "images/more/a.jpg"])
def test_one_name_for_two_files_is_refused(extra, tmp_path):
    pair(tmp_path)
    save(tmp_path / extra, VALUES)
    with pytest.raises(ServerError, match=f"both .*{extra.partition('/')[2]}"):
        InProcess(dataset(tmp_path))


def test_bad_masks_are_bad_samples_that_name_both_files(tmp_path):
    for stem in "abcd":
        pair(tmp_path, VALUES[:5] if stem == "a" else VALUES, stem)
    (tmp_path / "masks/b.png").write_bytes((tmp_path / "masks/b.png").read_bytes()[:50])
    served = InProcess(dataset(tmp_path))
    (tmp_path / "masks/c.png").unlink()
    *failures, (_, mask) = served.samples()
    for failure, stem, cause in zip(
        failures, "abc", ["is 16 x 5", "cannot be decoded", "cannot be read"], strict=True
    ):
        assert failure.replaceable and all(
            x in failure.message for x in (f"{stem}.jpg", f"{stem}.png", cause)
        )
    assert np.array_equal(mask, VALUES)


def test_exif_orientation(tmp_path):
    pair(tmp_path)
    save(tmp_path / "images/a.jpg", picture(12, 16), **turned(6))
    [failure] = InProcess(dataset(tmp_path)).samples()
    assert all(part in failure.message for part in ("a.jpg is 12 x 16", "a.png is 16 x 12", "exif: ignore"))
    assert np.array_equal(mask_of(tmp_path, exif="ignore"), VALUES)
    save(tmp_path / "masks/a.png", np.rot90(VALUES, -1))
    assert np.array_equal(mask_of(tmp_path), np.rot90(VALUES, -1))
    save(tmp_path / "masks/a.png", VALUES * np.uint16(999), **turned(6))
    assert np.array_equal(mask_of(tmp_path), np.rot90(VALUES * np.uint16(999), -1))
    assert np.array_equal(mask_of(tmp_path, exif="ignore"), VALUES * np.uint16(999))


def test_the_cache_keeps_masks_and_sees_them_change(tmp_path):
    pair(tmp_path)
    served = InProcess(dataset(tmp_path, [{"CenterCrop": 8}, {"RandomVerticalFlip": 1}]), memory=4 << 20)
    for _ in range(2):
        assert np.array_equal(served.samples()[0][1], VALUES[2:10, 4:12][::-1])
    assert served.registry.counts.misses == 1
    save(tmp_path / "masks/a.png", VALUES + 1)
    assert np.array_equal(served.samples(pass_count=1)[0][1], VALUES[2:10, 4:12][::-1] + 1)


def test_the_fingerprint_survives_a_move_but_not_another_meaning(tmp_path):
    pair(tmp_path / "here")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    here, there = (InProcess(dataset(tmp_path / name)).source for name in ("here", "there"))
    other = InProcess(dataset(tmp_path / "here", label_map={"others": 0})).source
    assert here.fingerprint == there.fingerprint != other.fingerprint


def test_urls(tmp_path):
    pytest.importorskip("fsspec")
    pair(tmp_path)
    urls = {name: f"file://{tmp_path}/{name}" for name in ("images", "masks")}
    assert np.array_equal(mask_of(tmp_path, **urls), VALUES)


def test_views_are_refused(tmp_path):
    pair(tmp_path)
    [failure] = InProcess(dataset(tmp_path, [{"Views": {"transforms": AUGMENT}}])).samples()
    assert "Remove Views" in failure.message


def test_batches_from_a_server(tmp_path, serve):
    for number in range(6):
        pair(tmp_path, VALUES * np.uint16(200 if number == 3 else 1), number)
    section = dataset(tmp_path, [{"Pad": [0, 0, 1, 0]}, "ToTensor"], classes=["road", "car", "sky"])
    with RemoteDataset(serve(one_dataset(section)).address, batch_size=6) as batches:
        [(images, masks)] = batches
        assert batches.classes == ["road", "car", "sky"] and batches.paths[5].endswith("5.jpg")
    assert (images.shape, images.dtype, masks.dtype) == ((6, 3, 12, 17), torch.float32, torch.int64)
    assert (masks[..., -1] == 255).all() and masks[:, 0, 2].tolist() == [2, 2, 2, 400, 2, 2]


@needs_real_data
def test_voc():
    voc, entries = REAL_DATA / "voc", [{"Resize": {"size": 256}}, {"CenterCrop": {"size": 224}}]
    served = InProcess(
        dataset(voc, entries, images=str(voc / "JPEGImages"), masks=str(voc / "SegmentationClass"))
    )
    for (_, mask), path in zip(served.samples(), sorted((voc / "SegmentationClass").iterdir()), strict=True):
        assert mask.any() and np.array_equal(mask, twins(entries)(Image.open(path)))
