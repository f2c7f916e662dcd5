"""The work that is timed, written once in the config's notation for every loader to follow."""

from dataclasses import dataclass
from typing import Any

TransformConfig = dict[str, dict[str, Any]]

SIZE = 224
MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]


@dataclass(frozen=True)
class Workload:
    """Transforms over one of the data sets in `benchmarks.data`."""

    transforms: list[TransformConfig]
    data: str = "folder"
    batch_size: int = 64
    size: int = SIZE
    shuffle: bool = True
    trains: bool = False  # each batch also goes through a training step of a small CNN

    @property
    def dtype(self) -> str:
        return "float32" if _NORMALIZE in self.transforms else "uint8"


def _sometimes(p: float, entry: TransformConfig) -> TransformConfig:
    return {"RandomApply": {"p": p, "transforms": [entry]}}


_FLIP: TransformConfig = {"RandomHorizontalFlip": {}}
_NORMALIZE: TransformConfig = {"Normalize": {"mean": MEAN, "std": STD}}
_CROP: list[TransformConfig] = [{"RandomResizedCrop": {"size": SIZE}}, _FLIP]
_SIMCLR_VIEW: list[TransformConfig] = [
    *_CROP,
    _sometimes(0.8, {"ColorJitter": {"brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.2}}),
    {"RandomGrayscale": {"p": 0.2}},
    _sometimes(0.5, {"GaussianBlur": {"kernel_size": 23}}),
]

# The heaviest workloads take small batches, so that a slow loader still gives dozens in a run.
WORKLOADS = {
    "crop": Workload(_CROP),
    "crop-float": Workload([*_CROP, _NORMALIZE]),
    "training": Workload([*_CROP, _NORMALIZE], trains=True),
    "validation": Workload([{"Resize": {"size": 256}}, {"CenterCrop": {"size": SIZE}}], shuffle=False),
    "large": Workload(_CROP, data="large", batch_size=8),
    "small": Workload(
        [{"Pad": {"padding": 4}}, {"RandomCrop": {"size": 32}}, _FLIP],
        data="small",
        batch_size=512,
        size=32,
    ),
    "simclr": Workload([{"Views": {"count": 2, "transforms": _SIMCLR_VIEW}}], batch_size=16),
    "randaugment": Workload([*_CROP, {"RandAugment": {}}, _NORMALIZE, {"RandomErasing": {"p": 0.25}}]),
    "segmentation": Workload(_CROP, data="segmentation"),
}
