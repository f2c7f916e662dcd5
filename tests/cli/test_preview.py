import json
import sys
from collections import deque

import numpy as np
import pytest
import torch
from PIL import Image

from loader_client import RemoteDataset
from loader_server.cli.preview.parts import conversions, find_parts
from loader_server.cli.preview.sheet import colour
from loader_server.transforms.table import parse_transforms
from tests.cli.layouts import boxed, masked
from tests.cli.running import call, write_config
from tests.kit import AUGMENT, NORMALIZE, InProcess, folder_dataset, one_dataset, picture


def preview(folder, dataset, *options):
    config = write_config(folder, one_dataset(dataset, workers=1))
    result = call("preview", "--config", config, "--out", folder / "out.png", *options)
    assert result.exit_code == 0, result.stderr
    return [line.split("\t") for line in result.stdout.splitlines()[1:]], np.asarray(
        Image.open(folder / "out.png")
    )


def find(sheet, tile):
    """Where the sheet holds exactly these pixels."""
    height, width = tile.shape[:2]
    spots = np.argwhere((sheet[:-height, :-width] == tile[0, 0]).all(2)).tolist()
    return [(y, x) for y, x in spots if np.array_equal(sheet[y : y + height, x : x + width], tile)]


def enlarged(image):
    return image.permute(1, 2, 0).numpy().repeat(4, 0).repeat(4, 1)


# With 100 samples on 3 ranks, the last step borrows from the one before.
@pytest.mark.parametrize("step", [2, 11])
def test_it_shows_the_very_pixels_and_files_of_a_step(tmp_path, server, photos, step):
    options = ["--seed", 5, "--epoch", 3, "--step", step, "--batch-size", 3, "--world-size", 3]
    rows, sheet = preview(tmp_path, folder_dataset(photos, [*AUGMENT, NORMALIZE]), *options)
    expected, spots = [], []
    for rank in range(3):
        place = {"seed": 5, "rank": rank, "world_size": 3}
        with RemoteDataset(
            server.address, "train", batch_size=3, shuffle=True, with_index=True, **place
        ) as ours:
            ours.set_epoch(3)
            for image, label, index in zip(*list(ours)[step], strict=True):
                expected.append([str(rank), str(int(index)), ours.paths[index], ours.classes[label]])
                spots += find(sheet, enlarged(image))
    assert rows == expected
    assert len(spots) == len(expected) and spots == sorted(spots)


def test_views_stand_side_by_side(tmp_path, photos):
    views = [{"Views": {"each": [[*AUGMENT, NORMALIZE], [*AUGMENT, "ToTensor"]]}}]
    _, sheet = preview(tmp_path, folder_dataset(photos, views), "--no-shuffle", "--batch-size", 1)
    [(images, _)] = InProcess(folder_dataset(photos, [{"Views": {"transforms": AUGMENT}}])).samples([0])
    [left], [right] = (find(sheet, enlarged(image)) for image in images)
    assert left[0] == right[0] and left[1] < right[1]


def test_a_mask_tints_its_object_wherever_the_transforms_put_it(tmp_path):
    masked(tmp_path / "images", tmp_path / "masks", 1)
    source = {"type": "segmentation", "images": "images", "masks": "masks", "classes": ["floor", "block"]}
    rows, sheet = preview(tmp_path, {"source": source, "transforms": [{"RandomHorizontalFlip": {"p": 1}}]})
    assert rows[0][3] == "mask: floor, block"
    tinted = (np.abs(sheet - (np.array(colour(1)) + 255) / 2) < 8).all(2)
    assert tinted.sum() == pytest.approx(60 * 60, rel=0.03)


def test_a_box_outlines_its_object(tmp_path):
    boxed(tmp_path / "images", tmp_path / "boxes.json", 1)
    source = {"type": "coco", "images": "images", "annotations": "boxes.json"}
    rows, sheet = preview(tmp_path, {"source": source, "transforms": [{"RandomHorizontalFlip": {"p": 1}}]})
    assert rows[0][3] == "1 box"
    outline = np.argwhere((sheet == colour(1)).all(2))
    (_, left), (bottom, right) = outline.min(0), outline.max(0)
    assert right - left == 60 and sheet[bottom - 55 : bottom - 5, left + 5 : right - 5].min() > 230


def test_a_pair_stands_side_by_side_above_its_caption(tmp_path):
    for seed, name in enumerate(("a.png", "b.png")):
        picture(40, 40, seed).save(tmp_path / name)
    (tmp_path / "list.csv").write_text("x,y,text,tags,age\na.png,b.png,two of a kind,u v,1.5\n")
    text = {"as": "text", "factory": "builtins:len"}
    fields = {
        "x": "image",
        "y": "image",
        "text": text,
        "tags": {"as": "multi_hot", "separator": " "},
        "age": "float",
    }
    dataset = {"source": {"type": "manifest", "path": str(tmp_path / "list.csv"), "fields": fields}}
    rows, sheet = preview(tmp_path, {**dataset, "transforms": [*AUGMENT, NORMALIZE]})
    assert rows[0][3] == "tags: u, v | age: 1.5 | two of a kind"
    [sample] = InProcess({**dataset, "transforms": AUGMENT}).samples()
    [left], [right] = (find(sheet, enlarged(sample[name])) for name in "xy")
    assert left[0] == right[0] and left[1] < right[1] and sample["text"] == 13


def test_a_step_past_the_epoch_is_refused(tmp_path, photos):
    config = write_config(tmp_path, one_dataset(folder_dataset(photos), workers=1))
    result = call("preview", "--config", config, "--step", 7)
    assert result.exit_code == 1 and "has 7 steps" in result.stderr


@pytest.mark.parametrize(
    "options", [["--rank", 1], ["--out", "data.yaml"], ["--batch-size", 0], ["--seed", 2**64]], ids=str
)
def test_wrong_options_are_usage_errors(options):
    result = call("preview", *options)
    assert result.exit_code == 2 and options[0] in result.stderr


RAMP = torch.linspace(0, 1, 48).reshape(3, 4, 4)


@pytest.mark.parametrize(
    "image", [RAMP, RAMP * 5 - 2, RAMP.bfloat16(), RAMP.permute(1, 2, 0).numpy(), (RAMP * 255).round().byte()]
)
def test_the_images_of_a_users_dataset_are_found_whatever_their_scale(image, tmp_path):
    sample = {"name": "x", "image": image, "mask": torch.ones(1, 4, 4, dtype=torch.int64)}
    parts = find_parts(sample, conversions(parse_transforms([], "", tmp_path)))
    assert np.abs(parts.images[0] - RAMP.permute(1, 2, 0).numpy() * 255).max() < 1.5
    assert len(parts.images) == 1 and parts.mask.shape == (4, 4) and parts.target == "x"


class Settings:
    """Unpickling it would run code."""

    def __reduce__(self):
        return sys.exit, (3,)


@pytest.mark.parametrize(
    ("file", "options"), [("last.pt", {"repeats": 2}), ("last.json", {"buckets": [(32, 32), (24, 40)]})]
)
def test_it_shows_the_batch_that_follows_a_saved_state(tmp_path, serve, photos, file, options):
    transforms = [{"RandomResizedCrop": {"param": "size"}}, {"RandomHorizontalFlip": {"param": "flip"}}]
    dataset = folder_dataset(photos, transforms, params={"size": 32, "flip": 0})
    address = serve(one_dataset(dataset, workers=1)).address
    with RemoteDataset(address, batch_size=3, shuffle=True, seed=9, with_index=True, **options) as loader:
        loader.set_epoch(2)
        loader.set_params(flip=1)
        batches = iter(loader)
        next(batches)
        state, _, (images, _, indices) = loader.state_dict(), next(batches), next(batches)
    if file.endswith(".json"):
        (tmp_path / file).write_text(json.dumps({"state": state}))
    else:
        others = {
            "args": Settings(),
            "model": torch.nn.Linear(2, 2),
            "best": np.float32(1),
            "steps": deque([1]),
        }
        torch.save({**others, "loops": [{"data": state}]}, tmp_path / file)
    rows, sheet = preview(tmp_path, dataset, "--state", tmp_path / file, "--batch-size", 3, "--step", 1)
    assert [int(row[1]) for row in rows] == indices.tolist()
    if "repeats" in options:
        assert all(find(sheet, enlarged(image)) for image in images)


def test_a_state_that_cannot_be_shown_is_explained(tmp_path, server, photos):
    config = write_config(tmp_path, one_dataset(folder_dataset(photos), workers=1))
    orders = {"train": {"shuffle": True}, "val": {}, "mined": {"sampler": [1, 2]}}
    states = {
        key: RemoteDataset(server.address, "train", batch_size=1, **o).state_dict()
        for key, o in orders.items()
    }
    torch.save(states, tmp_path / "all.pt")
    torch.save({"epoch": 3}, tmp_path / "none.pt")
    for arguments, message in [
        (["all.pt"], "--key: train, val, mined"),
        (["all.pt", "--key", "mined"], "only the run's own sampler"),
        (["all.pt", "--key", "vall"], "Did you mean 'val'?"),
        (["all.pt", "--seed", 1], "The state gives --seed"),
        (["none.pt"], "holds no state"),
        (["data.yaml"], "not from torch.save"),
        (["gone.pt"], "No such file"),
    ]:
        result = call("preview", "--config", config, "--state", tmp_path / arguments[0], *arguments[1:])
        assert result.exit_code and message in result.stderr
