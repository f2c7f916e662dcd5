"""The benchmark harness runs, and its sums are right. Nothing here asserts a speed."""

import itertools
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from benchmarks import cases
from benchmarks.data import files, open_data
from benchmarks.launcher import Launcher
from benchmarks.loaders import LOADERS
from benchmarks.measurement import Job, Measurement
from benchmarks.report import report
from benchmarks.results import Results
from benchmarks.run import unfair
from benchmarks.torch_datasets import stock
from benchmarks.workloads import WORKLOADS

COPIES = 64


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    photos = tmp_path_factory.mktemp("photos")
    noise = np.random.default_rng(0).integers(0, 256, (3, 90, 120, 3), dtype=np.uint8)
    for number, pixels in enumerate(noise):
        Image.fromarray(pixels).save(photos / f"{number}.JPEG")
    Image.new("CMYK", (8, 8)).save(photos / "cmyk.jpg")
    (photos / "empty.jpg").touch()
    return open_data(photos, tmp_path_factory.mktemp("work"), COPIES)


def runs(measurement, *rates, invocation="1", **more):
    setting = {"machine": "m", "data": "d", "seconds": 1, "version": "1", "invocation": invocation}
    return [{"name": measurement.name, "rate": rate, **setting, **more} for rate in rates]


def test_the_command_measures_ours_beside_the_dataloader(data, tmp_path):
    path = tmp_path / "results.jsonl"
    options = f"--case no-cache --only ours,stock --seconds 0.2 --runs 1 --copies {COPIES}".split()
    places = [data.photos[0].parent, "--work", data.root.parent, "--json", path]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *places, *options],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    results = Results.read(path)
    ours, theirs = results.records
    assert (ours["name"], ours["shared"]) == ("ours, crop, no cache", 0)
    assert 0 < ours["worker_mb"] < ours["memory_mb"]
    assert 0 <= ours["trainer_cpu_us"] < ours["cpu_us"]
    assert f"| over stock | {ours['rate'] / theirs['rate']:.2f}x |" in done.stdout
    assert done.stdout.strip() == report(results, ["no-cache"])


def test_several_trainers_and_a_failed_run(data, tmp_path):
    data.build("folder")
    two = Measurement("stock", "crop", trainers=2)
    with closing(Launcher(sys.executable)) as launcher:

        def measure(measurement, root=data.root):
            return launcher.ask("measure", Job(measurement, root, seconds=0.3, cores=1))

        assert measure(Measurement("stock", "large"), tmp_path) == {"error": "a trainer failed"}  # no data
        assert measure(replace(two, epochs=2, apart=0.1))["images"] == 2 * 2 * COPIES
        assert measure(replace(two, fifth="stopped"))["images"] >= COPIES


def test_copies_all_differ_and_odd_files_are_left_out(data):
    assert [path.name for path in data.photos] == ["0.JPEG", "1.JPEG", "2.JPEG"]
    assert len({path.read_bytes() for path in files(data.build("folder"))}) == COPIES


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_stock_dataset_does_each_workload(data, name):
    work = WORKLOADS[name]
    images, target = stock(str(data.build(work.data)), name)[0]
    views = images if name == "simclr" else [images]
    assert len(views) == 1 + (name == "simclr")
    for view in views:
        assert (view.shape, view.dtype) == ((3, work.size, work.size), getattr(torch, work.dtype))
    if name == "segmentation":
        assert (target.shape, target.dtype) == ((224, 224), torch.int64)


@pytest.mark.parametrize("peer", [*cases.PEERS, *cases.FFCV_RAW], ids=lambda peer: peer.loader)
def test_a_peer_gives_fresh_crops_in_each_epoch(data, peer):
    if not LOADERS[peer.loader].installed():
        pytest.skip(f"{peer.loader} is not installed")
    data.build(peer.data)
    job, loader = Job(peer, data.root, seconds=1, cores=1), LOADERS[peer.loader].load()
    if hasattr(loader, "prepare"):
        loader.prepare(job)
    passes = itertools.islice(loader.epochs(job, 0, ""), 2)
    crops = [image.numpy().tobytes() for batches in passes for b in batches for image in b[0]]
    assert len(crops) == 2 * COPIES
    assert len(set(crops)) > 1.8 * COPIES  # a few fall back on the same central crop


def test_measurements_have_distinct_names_and_survive_json():
    measurements = cases.needed(cases.CASES)
    assert len({measurement.name for measurement in measurements}) == len(measurements)
    for job in (Job(measurement, Path("work"), 1.5, 2) for measurement in measurements):
        assert Job.from_json(job.to_json()) == job


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.lists(st.integers(1, 9999), min_size=3, max_size=3), min_size=2, max_size=6))
def test_a_claim_is_our_median_over_the_best_peers_median(rates):
    pairs = zip((cases.UNCACHED, *cases.PEERS), rates, strict=False)
    results = Results([run for measurement, three in pairs for run in runs(measurement, *three)])
    ours, *peers = (sorted(three)[1] for three in rates)
    assert cases.CASES["no-cache"][0].value(results.median) == ours / max(peers)


def test_a_slow_trainer_may_cost_its_own_samples():
    claim = cases.CASES["fifth-trainer"][1]
    alone, four = runs(cases.UNCACHED, 1000), runs(cases.FOUR, 4000)
    results = Results(alone + four + runs(claim.ours, 3600, fifth_rate=90))
    assert claim.value(results.median) == pytest.approx(0.99)


def test_the_report_keeps_invocations_apart_and_leaves_out_unfair_runs():
    (theirs,) = cases.stock("crop")
    records = runs(cases.UNCACHED, 300) + runs(cases.UNCACHED, 9000, error="replayed")
    records += runs(theirs, 100) + runs(theirs, 200, invocation="2")
    text = report(Results(records))
    assert "| 3.00x | ≥ 2.4x | yes | stock DataLoader, 100/s |" in text
    assert "Not counted: ours, crop, no cache: replayed" in text
    text = report(Results(records + runs(cases.UNCACHED, 400, invocation="3")))
    assert "| 2.00x | ≥ 2.4x | **no** | stock DataLoader, 200/s; not interleaved |" in text


@pytest.mark.parametrize(
    ("measurement", "shared", "hits", "counts"),
    [
        (cases.UNCACHED, 0, 0, True),
        (cases.UNCACHED, 1, 0, False),
        (cases.UNCACHED, 0, 1, False),
        (cases.TILES, 0, 0, False),
        (cases.FOUR_CACHED, 9, 9, True),
        (replace(cases.FOUR_CACHED, own_seeds=True), 9, 9, False),
    ],
)
def test_a_run_counts_only_if_it_did_the_work_named(measurement, shared, hits, counts):
    assert (unfair(measurement, shared, {"hits": hits, "tile_hits": 0}) is None) == counts


def test_the_chart_shows_the_medians(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks.chart import draw

    draw(Results(runs(cases.UNCACHED, 1, 1234, 9000)), tmp_path / "chart.svg")
    assert ">1,234<" in (tmp_path / "chart.svg").read_text()
