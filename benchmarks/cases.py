"""The table of claims and their targets, grouped into the cases that `--case` names."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from benchmarks.claims import Claim, DelayClaim, SlowTrainerClaim, limit
from benchmarks.measurement import Measurement

ours = partial(Measurement, "ours")


def stock(workload: str) -> tuple[Measurement]:
    return (Measurement("stock", workload),)


def peers(**settings: object) -> tuple[Measurement, ...]:
    """Every other loader that reads JPEGs, on the usual work. turboloader has no uint8 output."""
    names = ("tuned", "dali", "spdl", "ffcv-jpeg", "turboloader")
    return tuple(Measurement(n, "crop-float" if n == "turboloader" else "crop", **settings) for n in names)


_COLD = {"cold": True, "epochs": 1, "steady": False}

PEERS = peers(epochs=5)  # one run gives both a steady rate and a whole job
DALI = PEERS[1]
DECODED = Measurement("decoded", "crop")
FFCV_RAW = Measurement("ffcv-raw", "crop")
COLD_PEERS = peers(**_COLD)
COLD_FFCV_RAW = tuple(Measurement(name, "crop", **_COLD) for name in ("ffcv-raw", "ffcv-quasi"))

UNCACHED = ours("crop")
CACHED = ours("crop", "default", epochs=20)
COLD_DISK = ours("crop", "disk", **_COLD)
QUARTER = ours("crop", "quarter", cold=True)
FOUR = ours("crop", trainers=4)
FOUR_CACHED = ours("crop", "default", trainers=4)
CAPTIONS = ours("crop", "default", source="captions")
WEBDATASET = Measurement("webdataset", "crop")
TIMM = tuple(Measurement(name, "deit-config") for name in ("timm", "timm-prefetcher"))
FIRST_FLOAT = ours("crop-float", "default", epochs=1, steady=False)


def unchanged(workload: str, epochs: int = 0) -> tuple[Measurement, Measurement, Measurement]:
    """A user's Dataset as a `python` source, in our DataLoader, and in torch's."""
    return (
        ours(workload, "default"),
        Measurement("dropin", workload, "default"),
        Measurement("stock", workload, epochs=epochs),
    )


def _both_ways(text: str, three: tuple[Measurement, ...], target: float) -> list[Claim]:
    source, dropin, torch = three
    return [
        Claim(f"{text}; `python` source", source, (torch,), target),
        Claim(f"{text}; `DataLoader`", dropin, (torch,), round(0.9 * target, 2)),
    ]


def _later(text: str, workload: str, target: float, epochs: int = 0) -> list[Claim]:
    return _both_ways(f"{text}; from epoch 2, all in memory", unchanged(workload, epochs), target)


def _pillow(text: str, workload: str) -> list[Claim]:
    source, dropin, torch = unchanged(workload, epochs=1)
    uncached = (replace(source, cache="none"), replace(dropin, cache="none"), torch)
    return [
        *_later(text, workload, 5, epochs=1),
        *_both_ways(f"{text}; no cache", uncached, 1.4),
        Claim(f"{text}; first epoch, start included; `DataLoader`", dropin, (torch,), 1.1, "job_1"),
    ]


PILLOW = unchanged("pillow-v1", epochs=1)
_PASSES = partial(Measurement, workload="few-rows", epochs=20, steady=False, persistent=False)

_OWN_CODE: dict[str, list[Claim]] = {
    "pillow-v1": _pillow("Pillow and torchvision v1", "pillow-v1"),
    "pillow-v2": _pillow("Pillow and torchvision v2", "pillow-v2"),
    "bytes": _later("JPEG bytes in memory, with a caption", "bytes", 4),
    "lmdb": _later("JPEG bytes in LMDB, with a caption", "lmdb", 4),
    "png-by-hand": _later("A PNG and its mask, resized by hand", "png-by-hand", 3.5),
    "albumentations": _later("`cv2.imread` and Albumentations", "albumentations", 2.5),
    "deit": _later("timm's DeiT recipe", "deit", 2.5),
    "own-simclr": _later("SimCLR in torchvision", "own-simclr", 2.5),
    "rows": _later("Rows of numbers", "rows", 1),
    "cifar": _later("CIFAR from an array", "cifar", 1),
    "new-pass": [
        DelayClaim(
            "Rows of numbers; further wait for the first batch of a pass that is not persistent",
            _PASSES("dropin", cache="default"),
            (_PASSES("stock"),),
            100,
        )
    ],
}

_COLD_TEXT = "A new server's first epoch from a prepared disk, `memory: 0`, page cache dropped"
_JOB_TEXT = "on default settings, from starting the server, all in memory"

_PIXEL_CACHE: dict[str, list[Claim]] = {
    "cold-disk": [
        Claim(f"{_COLD_TEXT}; over JPEGs, equally cold", COLD_DISK, COLD_PEERS, 3),
        Claim(f"{_COLD_TEXT}; over raw pixels, equally cold", COLD_DISK, COLD_FFCV_RAW, 1.5),
    ],
    "quarter": [
        Claim(
            "A quarter in memory and the rest on disk, in a memory limit; the peers have none",
            QUARTER,
            PEERS,
            3,
        )
    ],
    "slow-disk": [
        Claim(
            "Pixels on a disk throttled to 50 MB/s, JPEGs in the page cache; over no cache",
            ours("crop", "disk", throttle=50),
            (UNCACHED,),
            0.95,
        )
    ],
    "in-memory": [
        Claim("From epoch 2, all in memory; over tensors decoded beforehand", CACHED, (DECODED,), 2),
        Claim("From epoch 2, all in memory; over JPEGs", CACHED, PEERS, None),
    ],
    "jobs": [
        Claim(f"1 epoch in float32 {_JOB_TEXT}", FIRST_FLOAT, PILLOW[2:], 1.5, "job_1"),
        Claim(f"5 epochs {_JOB_TEXT}", CACHED, PEERS, 3, "job_5"),
    ],
    "long-job": [Claim(f"20 epochs {_JOB_TEXT}", CACHED, peers(epochs=20, steady=False), 5.5, "job_20")],
    "png": [Claim("PNG photos with masks, no cache", ours("png"), (Measurement("tuned", "png"),), 2.2)],
    "no-cache": [
        Claim("JPEG, no cache; over DALI", UNCACHED, (DALI,), 1.25),
        Claim("JPEG, no cache; over the best peer", UNCACHED, PEERS, None),
    ],
    "sharing": [Claim("4 trainers with one seed, no cache, in total; over 1", FOUR, (UNCACHED,), 3.3)],
    "resized": [
        Claim(
            "A leading `Resize` to 256 on the longer side, from epoch 2, all in memory; over `max_resolution=256`",
            ours("resized", "default"),
            (Measurement("ffcv-raw", "resized"),),
            None,
        )
    ],
}

_CAPTIONS_TEXT = "Captioned shards, from epoch 2, all in memory"

_OTHER: dict[str, list[Claim]] = {
    "ffcv-raw": [Claim("From epoch 2, all in memory; over raw pixels in memory", CACHED, (FFCV_RAW,), 2)],
    "costs": [
        limit("Private memory of a worker, no cache", UNCACHED, "worker_mb", 100, " MB"),
        limit("Time to the first batch, no cache", UNCACHED, "first_batch_s", 1, " s"),
        limit("A trainer's CPU time for an image, no cache", UNCACHED, "trainer_cpu_us", 60, " µs"),
        limit("A trainer's CPU time for an image, all in memory", CACHED, "trainer_cpu_us", 60, " µs"),
    ],
    "four-trainers": [
        Claim("4 trainers with one seed, all in memory, in total", FOUR_CACHED, PEERS, 12),
        Claim(
            "4 trainers with a seed each, all in memory, in total",
            replace(FOUR_CACHED, own_seeds=True),
            PEERS,
            4,
        ),
    ],
    "staggered": [
        limit(
            "Decodes for 4 trainers with one seed, 2 s apart, over the samples of one",
            replace(FOUR, epochs=2, steady=False, apart=2),
            "decode_ratio",
            1.3,
            "x",
        ),
    ],
    "fifth-trainer": [
        Claim(
            "Speed that 4 trainers keep beside a stopped one", replace(FOUR, fifth="stopped"), (FOUR,), 0.9
        ),
        SlowTrainerClaim(
            "Speed that 4 trainers keep beside a slow one, plus its own samples' share",
            replace(FOUR, fifth="slow"),
            (FOUR,),
            1,
            alone=UNCACHED,
        ),
    ],
    "sources": [
        Claim(f"`{source}` over `image_folder`, no cache", ours("crop", source=source), (UNCACHED,), 0.85)
        for source in ("tar", "manifest", "parquet")
    ],
    "captions": [
        Claim(
            "Captioned shards over `image_folder`, no cache",
            ours("crop", source="captions"),
            (UNCACHED,),
            0.9,
        ),
        Claim(f"{_CAPTIONS_TEXT}; over `image_folder`", CAPTIONS, (ours("crop", "default"),), 0.9),
        Claim(f"{_CAPTIONS_TEXT}; over WebDataset", CAPTIONS, (WEBDATASET,), 4),
    ],
    "yolo": [
        Claim(
            "YOLO boxes at 640 pixels, from epoch 2, all in memory",
            ours("yolo", "default"),
            (*stock("yolo"), Measurement("tuned", "yolo")),
            3,
        )
    ],
    "deit-config": [
        Claim(
            "The DeiT recipe in the config, from epoch 2, all in memory",
            ours("deit-config", "default"),
            TIMM,
            4,
        ),
        Claim("The DeiT recipe in the config, no cache, `repeats=3`", ours("deit-repeats"), TIMM, 2),
    ],
    "buckets": [
        Claim(
            "Buckets at 512 pixels, from epoch 2, all in memory",
            ours("buckets", "default"),
            (*stock("buckets"), Measurement("tuned", "buckets")),
            3,
        )
    ],
    "validation": [
        Claim(
            "Validation, from pass 3, all in memory", ours("validation", "default"), stock("validation"), 15
        ),
    ],
    "large-photos": [Claim("12-megapixel photos, no cache", ours("large"), stock("large"), 2.5)],
    "small-images": [
        Claim("Images of 32 x 32, from epoch 2, all in memory", ours("small", "default"), stock("small"), 10),
    ],
    "simclr": [Claim("SimCLR in the config, no cache", ours("simclr"), stock("simclr"), 4)],
    "randaugment": [
        Claim("RandAugment in the config, no cache", ours("randaugment"), stock("randaugment"), 2)
    ],
    "training": [
        Claim(
            "Training a small CNN, from epoch 2, all in memory",
            ours("training", "default"),
            stock("training"),
            None,
        ),
    ],
}

GROUPS = {"own-code": _OWN_CODE, "pixel-cache": _PIXEL_CACHE, "other": _OTHER}
CASES = _OWN_CODE | _PIXEL_CACHE | _OTHER


def named(names: Iterable[str]) -> list[str]:
    """The cases that these names of cases and groups stand for."""
    return list(dict.fromkeys(case for name in names for case in GROUPS.get(name, [name])))


def needed(cases: Iterable[str]) -> list[Measurement]:
    """Each measurement that these cases use, once."""
    claims = (claim for case in cases for claim in CASES[case])
    return list(dict.fromkeys(measurement for claim in claims for measurement in claim.needs))
