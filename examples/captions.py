"""Trains a small image-text model, as CLIP is trained, on WebDataset shards of captioned shapes.

python examples/captions.py
"""

import contextlib
import io
import random
import tarfile
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import nn

import loader_server
from loader_client import RemoteDataset

COLOURS = ["red", "green", "blue", "yellow", "white", "black"]
SHAPES = {"square": "rectangle", "disc": "ellipse"}
WORDS = ["<pad>", "a", "on", "ground", *COLOURS, *SHAPES]
LENGTH = 8


def tokenizer(length: int):
    """The server calls this once. Its workers call what it returns, for each caption."""
    numbers = {word: number for number, word in enumerate(WORDS)}
    return lambda text: ([numbers[word] for word in text.split()] + [0] * length)[:length]


def make_shards(folder: Path) -> None:
    chooser = random.Random(0)
    for number in range(4):
        with tarfile.open(folder / f"{number}.tar", "w") as shard:
            for key in range(128):
                (colour, ground), shape = chooser.sample(COLOURS, 2), chooser.choice(list(SHAPES))
                image, x, y = Image.new("RGB", (48, 48), ground), chooser.randrange(20), chooser.randrange(20)
                getattr(ImageDraw.Draw(image), SHAPES[shape])((x, y, x + 27, y + 27), colour)
                image.save(jpeg := io.BytesIO(), "JPEG")
                caption = f"a {colour} {shape} on a {ground} ground"
                for extension, data in (("jpg", jpeg.getvalue()), ("txt", caption.encode())):
                    member = tarfile.TarInfo(f"{number}{key:03}.{extension}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))


def train(folder: Path) -> None:
    text = {"from": "txt", "as": "text", "factory": "captions:tokenizer", "kwargs": {"length": LENGTH}}
    dataset = {
        "source": {
            "type": "tar",
            "shards": str(folder),
            "fields": {"image": {"from": "jpg", "as": "image"}, "tokens": text},
        },
        "transforms": [
            {"RandomResizedCrop": {"size": 24, "scale": [0.8, 1]}},
            "RandomHorizontalFlip",
            {"Normalize": {"mean": [0.5], "std": [0.5]}},
        ],
    }
    see = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 6 * 6, 32))
    read = nn.Sequential(nn.Embedding(len(WORDS), 16), nn.Flatten(), nn.Linear(16 * LENGTH, 32))
    optimizer = torch.optim.Adam([*see.parameters(), *read.parameters()], 3e-3)
    with (
        contextlib.chdir(Path(__file__).parent),  # The server looks for the module `captions` here.
        loader_server.start({"workers": 1, "datasets": {"train": dataset}}) as server,
        RemoteDataset(server.address, batch_size=32, shuffle=True) as batches,
    ):
        for epoch in range(4):
            losses = []
            for batch in batches:
                images, texts = map(nn.functional.normalize, (see(batch["image"]), read(batch["tokens"])))
                scores, pairs = 10 * images @ texts.T, torch.arange(len(images))
                loss = sum(nn.functional.cross_entropy(each, pairs) for each in (scores, scores.T)) / 2
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        make_shards(Path(temporary))
        train(Path(temporary))
