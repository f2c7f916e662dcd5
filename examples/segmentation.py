"""Trains torchvision's LR-ASPP for a few steps on synthetic images of shapes, each with a mask.

python examples/segmentation.py
"""

import random
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import loader_server
from loader_client import RemoteDataset

CLASSES = ["background", "square", "disc"]


def make_data(folder: Path) -> None:
    chooser = random.Random(0)
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for number in range(96):
        image, mask = Image.new("RGB", (96, 80), "grey"), Image.new("L", (96, 80))
        for label, shape, colour in ((1, "rectangle", "red"), (2, "ellipse", "blue")):
            x, y = chooser.randrange(56), chooser.randrange(40)
            for canvas, fill in ((image, colour), (mask, label)):
                getattr(ImageDraw.Draw(canvas), shape)((x, y, x + 39, y + 39), fill)
        image.save(folder / "images" / f"{number}.jpg")
        mask.save(folder / "masks" / f"{number}.png")


def train(folder: Path) -> None:
    dataset = {
        "source": {
            "type": "segmentation",
            "images": str(folder / "images"),
            "masks": str(folder / "masks"),
            "classes": CLASSES,
        },
        "transforms": [
            {"RandomResizedCrop": {"size": 64, "scale": [0.5, 1]}},
            {"RandomRotation": {"degrees": 10}},  # The corners of the mask become 255, which the loss skips.
            "RandomHorizontalFlip",
            {"Normalize": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}},
        ],
    }
    with (
        loader_server.start({"workers": 1, "datasets": {"train": dataset}}) as server,
        RemoteDataset(server.address, batch_size=8, shuffle=True) as batches,
    ):
        model = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=len(batches.classes))
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for step, (images, masks) in enumerate(batches):
            loss = torch.nn.functional.cross_entropy(model(images)["out"], masks, ignore_index=255)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        make_data(Path(temporary))
        train(Path(temporary))
