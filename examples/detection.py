"""Trains torchvision's Faster R-CNN for a few epochs on synthetic images of shapes, listed in COCO's format.

python examples/detection.py
"""

import json
import random
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

import loader_server
from loader_client import RemoteDataset

SHAPES = {10: "rectangle", 20: "ellipse"}


def make_data(folder: Path) -> None:
    chooser, images, objects = random.Random(0), [], []
    for number in range(8):
        image = Image.new("RGB", (chooser.randint(100, 140), 100), "grey")
        for category in chooser.sample(list(SHAPES), chooser.randint(0, 2)):  # Some images hold no shape.
            x, y, side = chooser.randrange(50), chooser.randrange(50), chooser.randint(30, 50)
            getattr(ImageDraw.Draw(image), SHAPES[category])((x, y, x + side - 1, y + side - 1), "orange")
            objects.append({"image_id": number, "category_id": category, "bbox": [x, y, side, side]})
        image.save(folder / f"{number}.jpg")
        images.append(
            {"id": number, "file_name": f"{number}.jpg", "width": image.width, "height": image.height}
        )
    categories = [{"id": category, "name": name} for category, name in SHAPES.items()]
    coco = {"images": images, "annotations": objects, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(coco))


def train(folder: Path) -> None:
    dataset = {
        "source": {"type": "coco", "images": str(folder), "annotations": str(folder / "instances.json")},
        # The model resizes and normalises for itself.
        "transforms": [{"ColorJitter": {"brightness": 0.3}}, "RandomHorizontalFlip", "ToTensor"],
    }
    with (
        loader_server.start({"workers": 1, "datasets": {"train": dataset}}) as server,
        RemoteDataset(server.address, batch_size=2, shuffle=True) as batches,
    ):
        model = fasterrcnn_mobilenet_v3_large_320_fpn(
            weights_backbone=None,
            num_classes=len(batches.classes),
            min_size=100,
            max_size=160,
            box_batch_size_per_image=16,
        )
        optimizer = torch.optim.Adam(model.parameters(), 3e-4, fused=True)
        for epoch in range(6):
            total = 0.0
            for images, targets in batches:
                loss = sum(model(images, targets).values())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
            print(f"epoch {epoch}: loss {total / len(batches):.3f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        make_data(Path(temporary))
        train(Path(temporary))
