import dataclasses
import json
import os
import pty
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from loader_client import RemoteDataset
from loader_protocol.report import CacheReport, DatasetReport, Profile, Report, TrainerReport
from loader_server.cli.status import poll as polling
from loader_server.cli.status.poll import Poll
from loader_server.cli.status.prometheus import _Reports
from loader_server.cli.status.reading import read
from loader_server.cli.status.verdict import judge
from loader_server.cli.status.view import render
from loader_server.cluster.directory import Directory, Membership
from loader_server.config.reader import read_config
from tests.cli.running import call, running, write_config
from tests.kit import folder_dataset, one_dataset

START = Report(
    host="here", uptime=0.0, ready=True, addresses=[], members=[], loaders=[1, 2], restarts=0, busy=0.0, cpu=0.0,
    made=0, delivered=0, window_used=0, window_limit=0, cache=CacheReport(), datasets=[], trainers=[],
)  # fmt: skip


def trainer(delivered=1000, shared=0, waited=5.0, name="t"):
    return TrainerReport(name, "train", 1, 2, delivered, shared, waited, 0)


def after_ten_seconds(**counters):
    busy = {"uptime": 10.0, "busy": 19.0, "cpu": 18.0, "trainers": [trainer()]}
    return dataclasses.replace(START, **{**busy, **counters})


def profiled(seconds, cache, calls=100):
    return {"profiles": {"train": Profile({"Image.open": calls}, seconds)}, "cache": cache}


@pytest.mark.parametrize(
    ("counters", "bottleneck", "advice"),
    [
        ({"ready": False}, "starting", "index"),
        ({"trainers": []}, "idle", "Start one"),
        ({"trainers": [trainer(delivered=0)]}, "idle", "something else"),
        ({"trainers": [trainer(waited=0.2)]}, "trainer", "nothing to change"),
        ({"busy": 4.0, "cpu": 4.0}, "delivery", "prefetch_batches"),
        ({"cpu": 3.0}, "storage", "raise workers"),
        ({}, "transforms", "Make it cheaper"),
        (profiled({"mine": 15.0, "(decoding)": 4.0}, CacheReport(5, 10, misses=9)), "transforms", "Make it"),
        (profiled({"mine": 4.0, "(decoding)": 15.0}, CacheReport(5, 10, misses=9)), "decoding", "filling"),
        (profiled({"mine": 4.0}, CacheReport(5, 10, misses=9)), "decoding", "filling"),
        (profiled({"(loader-server)": 19.0}, CacheReport()), "transforms", "smaller values"),
        ({"cache": CacheReport(5, 10, hits=99, misses=1)}, "transforms", "cheaper ones"),
        ({"cache": CacheReport(5, 10, misses=100)}, "decoding", "still filling"),
        ({"cache": CacheReport(10, 10, hits=30, misses=70)}, "decoding", "prepare"),
        ({"cache": CacheReport(0, 0, misses=100, disk_hits=100)}, "decoding", "more cores"),
    ],
)
def test_verdicts(counters, bottleneck, advice):
    verdict = judge(read(Poll({"a": START}), Poll({"a": after_ten_seconds(**counters)})))
    assert verdict.bottleneck == bottleneck and advice in verdict.advice


def test_a_trainer_on_two_servers_is_one_row_of_rates():
    before = dataclasses.replace(START, trainers=[trainer(500, 100, 1.0)])
    after = after_ten_seconds(trainers=[trainer(1500, 350, 3.0)])
    [row] = read(Poll({"a": before, "b": before}), Poll({"a": after, "b": after})).trainers
    assert (row.images_per_second, row.reused, row.waiting) == (200, 0.25, 0.2)


def test_a_restarted_server_counts_from_nothing():
    before = dataclasses.replace(START, uptime=500.0, made=9000)
    assert read(Poll({"a": before}), Poll({"a": after_ten_seconds(made=70)})).servers[0].made_per_second == 7


def test_a_profile_is_read_over_the_interval_and_its_names_stay_text():
    name = "[red]\x1b[2J"
    before = dataclasses.replace(START, **profiled({"(decoding)": 500.0, name: 1.0}, CacheReport(), 50))
    after = after_ten_seconds(**profiled({"(decoding)": 503.8, name: 16.2}, CacheReport(), 250))
    reading, console = read(Poll({"a": before}), Poll({"a": after})), Console(width=200)
    [profile] = reading.servers[0].profiles
    assert profile.sped_up == {"Image.open": 20} and profile.time == pytest.approx(
        {name: 0.8, "(decoding)": 0.2}
    )
    with console.capture() as captured:
        console.print(render(reading, judge(reading)))
    assert r"80% of theirs in [red]\x1b[2J" in captured.get()
    assert r"train: Sped up Image.open. The time goes to [red]\x1b[2J 80%, (decoding) 20%." in captured.get()
    samples = {
        (sample.name, sample.labels.get("function")): sample.value
        for family in _Reports(lambda: Poll({"a": after})).collect()
        for sample in family.samples
    }
    assert samples["loader_server_function_seconds_total", r"[red]\x1b[2J"] == 16.2
    assert samples["loader_server_sped_up_calls_total", "Image.open"] == 250


def test_names_stay_text():
    report = after_ten_seconds(
        trainers=[trainer(name="[red]\x1b[2J")], datasets=[DatasetReport("[/x]", 9, 2)]
    )
    reading, console = read(Poll(), Poll({"a": report}, absent=["[/y]"])), Console(width=100)
    with console.capture() as captured:
        console.print(render(reading, judge(reading)))
    assert all(text in captured.get() for text in (r"[red]\x1b[2J", "[/x]", "[/y]"))


def test_a_running_trainer_is_seen_and_judged(serve, tmp_path, photos):
    server = serve(config := write_config(tmp_path, one_dataset(folder_dataset(photos))))
    with RemoteDataset(server.address, batch_size=2) as batches, ThreadPoolExecutor() as threads:
        next(iter(batches))
        asked = threads.submit(call, "status", "--config", config, "--json", "--interval", 0.6)
        while not asked.done():
            for _ in batches:
                time.sleep(0.05)
                if asked.done():
                    break
    reading = json.loads(asked.result().stdout)
    [row], [host] = reading["trainers"], reading["servers"]
    assert str(os.getpid()) in row["name"] and row["images_per_second"] > 0
    assert (reading["verdict"]["bottleneck"] == "trainer") == (row["waiting"] < 0.1)
    assert host["loaders"] == 2 and host["datasets"] == [{"name": "train", "size": 100, "bad": 0}]


def test_a_list_of_members_is_followed_and_the_missing_are_named(server, tmp_path, photos, monkeypatch):
    monkeypatch.setattr(polling, "_TIMEOUT", 0.5)
    config = write_config(tmp_path, one_dataset(folder_dataset(photos)))
    directory = Directory(read_config(config), "tcp+plain://127.0.0.1:0", None, {})
    try:
        directory.membership = Membership([server.address, f"ipc://{tmp_path}/gone"], ["node-3 has no data."])
        result = call("status", "--address", directory.addresses[0], "--json", "--interval", 0.05)
    finally:
        directory.close()
    reading = json.loads(result.stdout)
    assert [each["address"] for each in reading["servers"]] == [server.address]
    assert "/gone" in reading["problems"][0] and reading["problems"][1] == "node-3 has no data."


def test_no_server_is_an_error_that_says_how_to_start_one(tmp_path):
    result = call("status", "--config", tmp_path / "data.yaml")
    assert result.exit_code == 1 and "Start one with" in result.stderr


def test_a_terminal_gets_a_live_view_until_ctrl_c(server):
    screen, terminal = pty.openpty()
    words, environment = (
        ("status", "--address", server.address, "--interval", 0.1),
        {**os.environ, "TERM": "xterm"},
    )
    with running(*words, stdout=terminal, env=environment) as process, open(screen, "rb", 0) as shown:
        os.close(terminal)
        text = b""
        while text.count(b"Memory cache") < 3:
            text += shown.read(1 << 16)
        process.send_signal(signal.SIGINT)
        while b"\x1b[?25h" not in text:  # The cursor is shown again.
            text += shown.read(1 << 16)
        assert process.wait(20) == 0


def test_prometheus_gets_the_same_counters_on_loopback(server):
    with (
        running("status", "--address", server.address, "--prometheus", 0) as process,
        RemoteDataset(server.address, "val", batch_size=50) as batches,
    ):
        url = process.stdout.readline().split()[-1]
        assert [each.laddr.ip for each in psutil.Process(process.pid).net_connections()] == ["127.0.0.1"]
        assert len(list(batches)) == 2
        least = server.status()["delivered"]
        text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(s.name.removeprefix("loader_server_"), s.labels.get("dataset")): s.value for s in samples}
    assert (
        values["up", None] == 1 and values["loaders", None] == 2 and values["dataset_samples", "val"] == 100
    )
    assert least <= values["delivered_total", None] <= server.status()["delivered"]
    assert values["trainer_delivered_total", "val"] >= 100
