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

from benchmarks import cases, cgroups
from benchmarks.bucketed import Bucketed
from benchmarks.data import files, open_data
from benchmarks.launcher import Launcher
from benchmarks.loaders import LOADERS
from benchmarks.measurement import Job, Measurement
from benchmarks.report import report
from benchmarks.results import Results, append
from benchmarks.run import epoch_figures, unfair
from benchmarks.torch_datasets import decoded, stock, tuned
from benchmarks.trainer import Log
from benchmarks.workloads import BUCKETS, WORKLOADS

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


def test_the_command_measures_ours_beside_the_dataloader_and_adds_only_missing_runs(data, tmp_path):
    path = tmp_path / "results.jsonl"

    def command(loaders):
        options = f"--case png --only {loaders} --seconds 0.2 --runs 1 --copies {COPIES}".split()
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
        return done.stdout.strip()

    printed = command("ours,tuned")
    results = Results.read(path)
    ours, theirs = results.records
    assert (ours["name"], ours["shared"]) == ("ours, png, no cache", 0)
    assert 0 < ours["worker_mb"] < ours["memory_mb"]
    assert 0 <= ours["trainer_cpu_us"] < ours["cpu_us"]
    assert f"| {ours['rate'] / theirs['rate']:.2f}x |" in printed
    assert printed == report(results, ["png"]) == command("ours")
    assert Results.read(path) == results
    assert str(data.root.parent) not in path.read_text()


def test_several_trainers_and_a_failed_run(data, tmp_path):
    data.build("folder")
    two = Measurement("stock", "crop", trainers=2)
    with closing(Launcher(sys.executable)) as launcher:

        def measure(measurement, root=data.root):
            return launcher.ask("measure", Job(measurement, root, seconds=0.3, cores=1))

        assert measure(Measurement("stock", "large"), tmp_path) == {"error": "a trainer failed"}  # no data
        assert measure(replace(two, epochs=2, steady=False, apart=0.1))["images"] == 2 * 2 * COPIES
        assert measure(replace(two, fifth="stopped"))["images"] >= COPIES
        assert "job_5" in measure(Measurement("stock", "crop", epochs=5))  # however short the stretch


def test_copies_all_differ_and_odd_files_are_left_out(data):
    assert [path.name for path in data.photos] == ["0.JPEG", "1.JPEG", "2.JPEG"]
    assert len({path.read_bytes() for path in files(data.build("folder"))}) == COPIES


STOCK = sorted({m.workload for m in cases.needed(cases.CASES) if m.loader == "stock" and not m.work.buckets})


@pytest.mark.parametrize(
    ("build", "name"),
    [*((stock, name) for name in STOCK), (tuned, "png"), (decoded, "crop")],
)
def test_a_dataset_does_each_workload(data, monkeypatch, build, name):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    monkeypatch.setattr("cv2.setNumThreads", lambda count: None)  # other tests share this process
    work = WORKLOADS[name]
    sample = build(str(data.build(work.data)), name)[0]
    images, target = sample.values() if isinstance(sample, dict) else sample
    views = images if "simclr" in name else [images]
    assert len(views) == 1 + ("simclr" in name)
    for view in views:
        assert (view.shape, view.dtype) == (work.shape, getattr(torch, work.dtype))
    if work.data == "png":
        assert (target.shape, target.dtype) == ((224, 224), torch.int64)


@pytest.mark.parametrize("pillow", [True, False])
def test_the_peers_buckets_give_each_sample_once_in_batches_of_one_size(data, pillow):
    dataset = Bucketed(data.build("fewer"), WORKLOADS["buckets"], pillow)
    batches = list(dataset.batches(seed=0))
    assert sorted(itertools.chain(*batches)) == list(range(len(dataset)))
    for batch in batches:
        [size] = {dataset[index][0].shape[1:] for index in batch}
        assert size in BUCKETS


@pytest.mark.parametrize(
    "peer", [*cases.PEERS, *cases.COLD_FFCV_RAW, cases.WEBDATASET], ids=lambda peer: peer.loader
)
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
    assert cases.CASES["no-cache"][1].value(results.median) == ours / max(peers)


def test_a_slow_trainer_may_cost_its_own_samples():
    claim = cases.CASES["fifth-trainer"][1]
    alone, four = runs(cases.UNCACHED, 1000), runs(cases.FOUR, 4000)
    results = Results(alone + four + runs(claim.ours, 3600, fifth_rate=90))
    assert claim.value(results.median) == pytest.approx(0.99)


def test_a_whole_job_counts_its_start_and_only_epochs_that_ended():
    arrivals = [(13.0 + step, 50) for step in range(11)]
    log = Log(asked=12, arrivals=arrivals, epoch_ends=[2, 4, 6, 8, 10])
    assert epoch_figures(log, origin=10) == {
        "epoch_images": 100,
        "job_1": 25,
        "job_5": 500 / 12,
        "epoch_2": 50,
    }


def test_a_whole_job_is_set_against_the_peer_that_finishes_it_first():
    quick_start, quick_steps = cases.PEERS[:2]
    records = (
        runs(cases.CACHED, 1, job_5=600) + runs(quick_start, 1, job_5=200) + runs(quick_steps, 9, job_5=100)
    )
    assert cases.CASES["jobs"][1].value(Results(records).median) == 3


def test_a_new_pass_is_judged_by_the_further_wait():
    (claim,) = cases.CASES["new-pass"]
    records = runs(claim.ours, 1, epoch_wait_ms=130) + runs(*claim.against, 1, epoch_wait_ms=50)
    assert "| 80 ms | ≤ 100 ms | yes |" in report(Results(records))


def test_the_report_pools_runs_of_the_same_code_and_leaves_out_unfair_ones():
    (claim,) = cases.CASES["png"]
    records = runs(claim.ours, 200) + runs(claim.ours, 9000, error="replayed") + runs(*claim.against, 100)
    records += runs(claim.ours, 400, invocation="2")
    text = report(Results(records))
    assert "| 300/s | tuned DataLoader, 100/s | 3.00x | ≥ 2.2x | yes |" in text
    assert "Not counted: ours, png, no cache: replayed" in text
    changed = Results(records + runs(claim.ours, 150, invocation="3", code="new"))
    assert "100/s; not interleaved | 1.50x | ≥ 2.2x | **no** |" in report(changed)
    assert "| 1.50x |\n" in report(changed, targets=False)
    assert "Target" not in report(changed, targets=False)


def test_the_report_shows_a_second_epoch_that_is_slower_than_the_rest():
    assert "1,000/s; epoch 2 alone 300/s" in report(Results(runs(cases.CACHED, 1000, epoch_2=300)))
    assert "alone" not in report(Results(runs(cases.CACHED, 1000, epoch_2=990)))


def test_a_results_file_keeps_no_folder_of_an_error(tmp_path):
    append(tmp_path / "results.jsonl", {"error": "OSError: '/home/me/work/1.jpg' at 50 MB/s"})
    assert Results.read(tmp_path / "results.jsonl").records == [{"error": "OSError: '1.jpg' at 50 MB/s"}]


@pytest.mark.parametrize(
    ("measurement", "figures", "counts"),
    [
        (cases.UNCACHED, {}, True),
        (cases.UNCACHED, {"shared": 1}, False),
        (cases.UNCACHED, {"cache": {"hits": 1}}, False),
        (cases.COLD_DISK, {"cache": {"disk_hits": 1}, "read_kb": 1}, True),
        (cases.COLD_DISK, {"cache": {"disk_hits": 0}, "read_kb": 1}, False),
        (cases.COLD_PEERS[0], {"read_kb": 0}, False),
        (cases.FOUR_CACHED, {"shared": 9}, True),
        (replace(cases.FOUR_CACHED, own_seeds=True), {"shared": 9}, False),
    ],
)
def test_a_run_counts_only_if_it_did_the_work_named(measurement, figures, counts):
    assert (unfair(measurement, figures) is None) == counts


@pytest.mark.parametrize("shared", [10, 11])
def test_with_repeats_only_the_copies_of_one_sample_an_epoch_may_be_shared(shared):
    problem = unfair(Measurement("ours", "deit-repeats"), {"shared": shared, "epochs_ended": 5})
    assert bool(problem) == (shared == 11)


def test_a_limit_that_cannot_be_set_is_refused_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    with pytest.raises(cgroups.NotAllowed, match="cannot be made"), cgroups.limited(tmp_path, 10**9, 0):
        pass
    assert not list(tmp_path.iterdir())


def test_the_chart_shows_the_medians(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks.chart import draw

    draw(Results(runs(cases.UNCACHED, 1, 1234, 9000)), tmp_path / "chart.svg")
    assert ">1,234<" in (tmp_path / "chart.svg").read_text()
