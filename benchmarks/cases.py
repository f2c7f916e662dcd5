"""The table of claims and their targets, grouped into the cases that `--case` names."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from benchmarks.claims import Claim, SlowTrainerClaim, limit
from benchmarks.measurement import Measurement

ours = partial(Measurement, "ours")


def stock(workload: str) -> tuple[Measurement]:
    return (Measurement("stock", workload),)


TURBOLOADER = Measurement("turboloader", "crop-float")  # it has no uint8 output
PEERS = (*(Measurement(n, "crop") for n in ("tuned", "dali", "spdl", "ffcv-jpeg")), TURBOLOADER)
FLOAT_PEERS = (*(Measurement(n, "crop-float") for n in ("tuned", "dali")), TURBOLOADER)
FFCV_RAW = (Measurement("ffcv-raw", "crop"),)

UNCACHED = ours("crop")
UNCACHED_FLOAT = ours("crop-float")
TILES = ours("crop", "tiles")
CACHED = ours("crop", "default")
FOUR = ours("crop", trainers=4)
FOUR_CACHED = replace(CACHED, trainers=4)
OWN = ours("crop-float", source="python")  # serves the very Dataset that "stock" loads

CASES: dict[str, list[Claim]] = {
    "float32": [
        Claim("no cache, over stock", UNCACHED_FLOAT, stock("crop-float"), 2),
        Claim("no cache, over the best peer", UNCACHED_FLOAT, FLOAT_PEERS, 1),
        limit("private memory of a worker", UNCACHED_FLOAT, "worker_mb", 100, " MB"),
        limit("time to the first batch", UNCACHED_FLOAT, "first_batch_s", 1, " s"),
        limit("longest wait for a new epoch", UNCACHED_FLOAT, "epoch_wait_ms", None, " ms"),
    ],
    "own-dataset": [
        Claim("1 trainer, over stock", OWN, stock("crop-float"), 1),
        Claim("4 trainers, over stock", replace(OWN, trainers=4), stock("crop-float"), 3),
    ],
    "no-cache": [
        Claim("over the best peer", UNCACHED, PEERS, 1.25),
        Claim("over stock", UNCACHED, stock("crop"), 2.4),
    ],
    "first-epoch": [
        Claim("filling the cache, over stock", replace(CACHED, epochs=1), stock("crop"), 1.8),
    ],
    "tile-store": [
        Claim("over the best peer", TILES, PEERS, 2),
        limit("size on disk, over the JPEGs'", TILES, "store_ratio", 1.1, "x"),
    ],
    "later-epochs": [
        Claim("over FFCV's raw mode", CACHED, FFCV_RAW, 2),
        Claim("over the best peer", CACHED, PEERS, 4),
        Claim("float32, over stock", ours("crop-float", "default"), stock("crop-float"), 8),
    ],
    "trainer-cpu": [
        limit("an image, no cache", UNCACHED, "trainer_cpu_us", 60, " µs"),
        limit("an image, later epochs", CACHED, "trainer_cpu_us", 60, " µs"),
    ],
    "four-trainers": [
        Claim("no cache, over the best peer", FOUR, PEERS, 4),
        Claim("later epochs, over the best peer", FOUR_CACHED, PEERS, 12),
        Claim("a seed each, over the best peer", replace(FOUR_CACHED, own_seeds=True), PEERS, 4),
    ],
    "sharing": [
        Claim("4 trainers, over 1", FOUR, (UNCACHED,), 3.3),
        Claim("4 trainers, over stock", FOUR, stock("crop"), 8),
        Claim("8 trainers, over stock", ours("crop", trainers=8), stock("crop"), 12),
    ],
    "staggered": [
        limit(
            "decodes for 4 trainers 2 s apart, over the samples of one",
            replace(FOUR, epochs=2, apart=2),
            "decode_ratio",
            1.3,
            "x",
        ),
    ],
    "fifth-trainer": [
        Claim("speed kept beside a stopped one", replace(FOUR, fifth="stopped"), (FOUR,), 0.9),
        SlowTrainerClaim(
            "speed kept beside a slow one, plus its own samples' share",
            replace(FOUR, fifth="slow"),
            (FOUR,),
            1,
            alone=UNCACHED,
        ),
    ],
    "sources": [
        Claim("tar, over image_folder", ours("crop", source="tar"), (UNCACHED,), 0.85),
        Claim("manifest, over image_folder", ours("crop", source="manifest"), (UNCACHED,), 0.85),
        Claim("parquet, over image_folder", ours("crop", source="parquet"), (UNCACHED,), 0.85),
    ],
    "validation": [
        Claim("later epochs, over stock", ours("validation", "default"), stock("validation"), 15),
    ],
    "large-photos": [Claim("no cache, over stock", ours("large"), stock("large"), 2.5)],
    "small-images": [
        Claim("later epochs, over stock in memory", ours("small", "default"), stock("small"), 10),
    ],
    "simclr": [Claim("no cache, over stock", ours("simclr"), stock("simclr"), 4)],
    "randaugment": [Claim("no cache, over stock", ours("randaugment"), stock("randaugment"), 2)],
    "segmentation": [Claim("no cache, over stock", ours("segmentation"), stock("segmentation"), 2)],
    "training": [
        Claim("later epochs, over stock", ours("training", "default"), stock("training"), None),
    ],
}


def needed(cases: Iterable[str]) -> list[Measurement]:
    """Each measurement that these cases use, once."""
    claims = (claim for case in cases for claim in CASES[case])
    return list(dict.fromkeys(measurement for claim in claims for measurement in claim.needs))
