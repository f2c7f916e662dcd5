"""The work that is timed: transforms in the config's notation for every loader to follow, or a user's code."""

from dataclasses import dataclass, field
from typing import Any

TransformConfig = dict[str, dict[str, Any]]

SIZE = 224
MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]
LONGER_SIDE = 256
COLUMNS = 64
POLICY = "rand-m9-mstd0.5-inc1"
BUCKETS = [(512, 512), (448, 576), (576, 448), (384, 640), (640, 384)]


@dataclass(frozen=True)
class Workload:
    """Transforms, or a Dataset in `benchmarks.user_datasets`, over one of the data sets in `benchmarks.data`."""

    transforms: list[TransformConfig] = field(default_factory=list)
    code: str = ""
    data: str = "folder"
    batch_size: int = 64
    shape: tuple[int, ...] = (3, SIZE, SIZE)
    shuffle: bool = True
    repeats: int = 1
    buckets: list[tuple[int, int]] | None = None  # they take the place of `shape`'s height and width
    trains: bool = False  # each batch also goes through a training step of a small CNN

    @property
    def dtype(self) -> str:
        return "float32" if self.code or _NORMALIZE in self.transforms else "uint8"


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
_DEIT: list[TransformConfig] = [
    {"RandomResizedCrop": {"size": SIZE, "interpolation": "bicubic"}},
    _FLIP,
    {"TimmRandAugment": {"policy": POLICY, "interpolation": "bicubic"}},
    _NORMALIZE,
    {"RandomErasing": {"p": 0.25, "value": "random"}},
]
_TO_BUCKET: list[TransformConfig] = [
    {name: {"size": {"param": "size"}}} for name in ("ResizeToCover", "RandomCrop")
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
        shape=(3, 32, 32),
    ),
    "simclr": Workload([{"Views": {"count": 2, "transforms": _SIMCLR_VIEW}}], batch_size=16),
    "randaugment": Workload([*_CROP, {"RandAugment": {}}, _NORMALIZE, {"RandomErasing": {"p": 0.25}}]),
    "png": Workload(_CROP, data="png", batch_size=16),
    "yolo": Workload(
        [{"Resize": {"size": [640, 640]}}, _FLIP], data="yolo", batch_size=16, shape=(3, 640, 640)
    ),
    "resized": Workload([{"Resize": {"size": LONGER_SIDE - 1, "max_size": LONGER_SIDE}}, *_CROP]),
    "deit-config": Workload(_DEIT, data="fewer"),
    "deit-repeats": Workload(_DEIT, data="fewer", repeats=3),
    "buckets": Workload([*_TO_BUCKET, _FLIP, _NORMALIZE], data="fewer", batch_size=8, buckets=BUCKETS),
    "pillow-v1": Workload(code="pillow_v1"),
    "pillow-v2": Workload(code="pillow_v2"),
    "bytes": Workload(code="BytesInMemory", data="fewer"),
    "lmdb": Workload(code="Lmdb", data="lmdb"),
    "png-by-hand": Workload(code="PngAndMask", data="png", batch_size=16),
    "albumentations": Workload(code="Albumentations", data="fewer"),
    "deit": Workload(code="deit", data="fewer"),
    "own-simclr": Workload(code="simclr", data="few", batch_size=16),
    "rows": Workload(code="Rows", data="rows", batch_size=256, shape=(COLUMNS,)),
    "few-rows": Workload(code="Rows", data="few-rows", shape=(COLUMNS,)),
    "cifar": Workload(code="Cifar", data="cifar", batch_size=128, shape=(3, 32, 32)),
}
