"""Does a pretrained model give the same answers through our validation pipeline as through torchvision's?

    python -m benchmarks.agreement FOLDER

Needs timm, which downloads the model. Exits with 1 if the top-1 answers agree on fewer than 99% of the photos.
"""

import argparse
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

import loader_server
from loader_client import RemoteDataset

MODEL = "hf_hub:timm/resnet18.a1_in1k"
TARGET = 0.99
NORMALIZE = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@torch.inference_mode()
def compare(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """The class probabilities of every photo, through our pipeline and through torchvision's."""
    model = timm.create_model(MODEL, pretrained=True).eval()
    to_floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(**NORMALIZE)]
    reference = v2.Compose([v2.Resize(256), v2.CenterCrop(224), *to_floats])
    dataset = {
        "source": {"type": "image_folder", "root": folder, "labels": False},
        "transforms": [{"Resize": 256}, {"CenterCrop": 224}, {"Normalize": NORMALIZE}],
    }
    ours, theirs = [], []
    with (
        loader_server.start({"datasets": {"val": dataset}}) as server,
        RemoteDataset(server.address, batch_size=16, with_index=True) as batches,
    ):
        for images, indices in batches:
            ours.append(model(images))
            theirs.append(model(torch.stack([reference(upright(batches.paths[index])) for index in indices])))
    return torch.cat(ours).softmax(1), torch.cat(theirs).softmax(1)


def upright(path: str) -> Image.Image:
    """The server applies EXIF orientation, so the reference does too."""
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="photos, at any depth")
    ours, theirs = compare(parser.parse_args().folder)
    same = int((ours.argmax(1) == theirs.argmax(1)).sum())
    print(f"The same top-1 answer on {same} of {len(ours)} photos ({same / len(ours):.1%}).")
    print(f"The largest difference in any class's probability is {(ours - theirs).abs().max():.4f}.")
    raise SystemExit(same < TARGET * len(ours))


if __name__ == "__main__":
    main()
