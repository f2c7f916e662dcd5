"""What remote sources ask of a store, and what they make of its answers."""

import os
import random
import subprocess
import sys
import threading
import time
import urllib.request

import pytest
import xxhash

from loader_protocol.hashing import digest
from loader_server.errors import ServerError
from loader_server.runtime.subprocesses import export_system_proxies, run_in_subprocess
from loader_server.sources.storage.remote_files import IN_FLIGHT
from loader_server.sources.storage.storage import Storage
from loader_server.sources.storage.transient import is_transient
from loader_server.sources.storage.urls import redact
from tests.sources.mock_store import MockStore

both = pytest.mark.parametrize("scheme", ["s3", "http"])
with_and_without_disk = pytest.mark.parametrize("cache", [None, "cache"])


@pytest.fixture
def store(dummy_aws, monkeypatch):
    with MockStore() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server
        server.shutdown()


@pytest.fixture
def folder(store, opened):
    def open_folder(scheme, count=8, cache=None):
        for number in range(count):
            store.files.setdefault(f"set/{'ab'[2 * number // count]}/{number:02}.png", b"old %d" % number)
        root, options = f"{store.root(scheme)}/set", store.options(scheme)
        source = opened(cache, data={"type": "image_folder", "root": root, "storage_options": options})
        store.take()
        return source

    return open_folder


def epoch(source, pass_count, held, indices=None):
    """Reads as a worker does, with `held` for its cache."""
    indices = list(range(source.size)) if indices is None else indices
    source.refresh(indices, pass_count)
    for index in indices:
        if index in held and held[index][0] != source.file_version(index):
            del held[index]
    source.read_ahead([index for index in indices if index not in held])
    for index in indices:
        if index not in held:
            held[index] = source.file_version(index), source.read_bytes(index)
    return [held[index][1] for index in indices]


@both
@with_and_without_disk
def test_a_cold_epoch_takes_one_request_a_sample_with_32_in_flight(store, folder, scheme, cache):
    source = folder(scheme, 2 * IN_FLIGHT, cache)
    store.barrier = threading.Barrier(IN_FLIGHT, timeout=20)
    assert epoch(source, 1, {}) == [b"old %d" % number for number in range(source.size)]
    assert store.take() == ["GET"] * source.size


@pytest.mark.parametrize(("scheme", "look_ups"), [("s3", ["LIST"] * 2), ("http", ["HEAD"] * 8)])
def test_all_workers_together_look_a_file_up_once_a_pass(store, folder, scheme, look_ups):
    source, held = folder(scheme), {}
    epoch(source, 1, held)
    epoch(source, 1, held)
    assert store.take() == ["GET"] * 8
    run_in_subprocess(lambda: source.refresh(range(8), 2))
    epoch(source, 2, held)
    assert store.take() == look_ups


@pytest.mark.parametrize("kind", ["s3", "http", "no version", "whole seconds", "other driver"])
@with_and_without_disk
def test_a_rewritten_file_is_seen_from_the_next_pass(store, folder, kind, cache, monkeypatch):
    if kind == "no version":
        store.version = lambda data: {}
    elif kind == "whole seconds":
        store.version = lambda data: {"Last-Modified": "Sat, 01 Jan 2000 00:00:00 GMT"}
        date = "http.server.BaseHTTPRequestHandler.date_time_string"
        monkeypatch.setattr(date, lambda _: "Sat, 01 Jan 2000 00:00:00 GMT")
    elif kind == "other driver":
        monkeypatch.setattr("loader_server.sources.storage.drivers.is_s3", lambda url: False)
        monkeypatch.setattr(store, "options", lambda _: {"endpoint_url": store.url, "max_concurrency": 1})
    source = folder("s3" if kind in ("s3", "other driver") else "http", cache=cache)
    keys, held, draw = list(store.files), {}, random.Random(0)
    for pass_count in range(1, 10):
        store.files[draw.choice(keys)] = b"new %d" % pass_count
        indices = draw.sample(range(8), 5)
        kept = {index: held[index] for index in held if held[index][1] == store.files[keys[index]]}
        assert epoch(source, pass_count, held, indices) == [store.files[keys[index]] for index in indices]
        assert all(held[index] is kept[index] for index in kept)


@both
def test_bytes_read_ahead_never_go_under_a_newer_version(store, folder, scheme):
    source = folder(scheme, cache="cache")
    source.file_version(0)
    source.read_ahead([0])
    source._remote._fetcher.peek(0)
    store.files["set/a/00.png"] = b"new"
    run_in_subprocess(lambda: source.refresh([0], 1))
    assert source.read_bytes(0) == b"new"


def test_saved_versions_are_the_same_from_a_listing_and_a_read(store, folder):
    listed, read = folder("s3", cache="cache"), folder("s3", cache="cache")
    read.read_bytes(0)
    etag = store.version(b"old 0")["ETag"]
    saved = xxhash.xxh3_64_intdigest(f"5:{digest(etag)}".encode()).to_bytes(8, sys.byteorder)
    assert listed.file_version(0) == read.file_version(0) == listed.name(0).encode() + saved


def test_a_file_that_cannot_be_looked_up_is_read_again(store, folder):
    source, held = folder("http"), {}
    epoch(source, 1, held)
    del store.files["set/a/00.png"]
    with pytest.raises(FileNotFoundError):
        epoch(source, 2, held)


def test_the_time_of_a_web_file_is_a_stable_version(store):
    store.files["a"], url = b"a", f"{store.url}/data/a"
    store.modified_at(time.time() - 3600)
    first = Storage().entry(url)
    assert first.version and not first.recent and Storage().fetch(url) == (b"a", first)
    store.modified_at(time.time() - 60)
    assert Storage().entry(url) != first


def test_a_file_on_the_hugging_face_hub_has_its_blob_for_a_version(store, monkeypatch):
    hub = pytest.importorskip("huggingface_hub.hf_api")
    blob = {"path": "set/a.png", "size": 1, "oid": "first"}
    for call in ("repo_info", "list_repo_tree", "get_paths_info"):
        monkeypatch.setattr(hub.HfApi, call, lambda *_, **__: [hub.RepoFile(**blob)])
    storage, folder = Storage({"endpoint": store.url, "token": False}), "hf://datasets/owner/name/set"
    first = storage.entries(folder)["a.png"]
    assert first.version and storage.entry(f"{folder}/a.png") == first
    blob["oid"] = "second"
    assert first != storage.entry(f"{folder}/a.png") == storage.entries(folder)["a.png"]


@both
@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_changed_shard_is_an_error(store, opened, tar_bytes, scheme, mode):
    store.files["0.tar"] = tar_bytes([("a.png", b"old"), ("b.png", b"two")], mode)
    shards = {"type": "tar", "shards": f"{store.root(scheme)}/0.tar", "labels": False}
    source, held = opened(data={**shards, "storage_options": store.options(scheme)}), {}
    store.take()
    assert epoch(source, 1, held) == epoch(source, 1, held) == [b"old", b"two"]
    assert store.take() == ["HEAD"] + ["GET"] * 2 * (mode == "w")
    for changed in (tar_bytes([("a.png", b"new"), ("b.png", b"two")], mode), b"short"):
        store.files["0.tar"] = changed
        if mode == "w":
            with pytest.raises(ServerError, match="shard that has changed"):
                source.read_bytes(0)
    with pytest.raises(ServerError, match="shard that has changed"):
        epoch(source, 2, held)


@pytest.mark.parametrize(
    ("scheme", "status", "code", "transient", "said"),
    [
        ("s3", 400, "ExpiredToken", True, "ExpiredToken"),
        ("s3", 403, "InvalidAccessKeyId", True, "HTTP 403"),
        ("s3", 403, "AccessDenied", False, "Permission denied"),
        ("http", 404, "", False, "No such file"),
        *[("http", status, "", True, f"HTTP {status}") for status in (401, 403, 429, 503)],
    ],
)
def test_a_refusal_is_reported_as_what_it_is(store, scheme, status, code, transient, said):
    store.failures += [(status, code)] * 100
    with pytest.raises(OSError, match=said) as raised:
        Storage(store.options(scheme)).fetch(f"{store.root(scheme)}/a.png")
    assert is_transient(raised.value) == transient


def test_the_start_outlasts_a_busy_server_and_names_a_refusal(store, opened, tmp_path):
    store.files.update({"all.csv": b"path\na.png\n", "a.png": b"a"})
    remote = {"type": "manifest", "path": f"{store.url}/data/all.csv?Signature=hush"}
    store.failures += [(503, ""), (429, "")]
    assert opened(data=remote).read_bytes(0) == b"a"
    store.failures += [(401, "")] * 100
    (tmp_path / "all.csv").write_text(f"path\n{store.url}/data/a.png?Signature=hush\n")
    with pytest.raises(ServerError, match="HTTP 401 Unauthorized"):
        opened(data=remote)
    with pytest.raises(ServerError, match=r"a.png\?Signature=\*\*\*.*HTTP 401 Unauthorized"):
        opened(data={"type": "manifest", "path": "all.csv"})


@pytest.mark.parametrize("keys", [{"type": "manifest", "path": "URL"}, {"type": "tar", "shards": "URL"},
                                  {"type": "coco", "images": ".", "annotations": "URL"}])  # fmt: skip
def test_a_faulty_file_is_named_without_its_signature(store, opened, keys):
    store.files["list.tar"], url = b"path,label\n,\n,x\n", f"{store.url}/data/list.tar?Signature=hush"
    with pytest.raises(ServerError, match=r"list\.tar\?Signature=\*\*\*") as raised:
        opened(data={key: value.replace("URL", url) for key, value in keys.items()})
    assert "hush" not in str(raised.value)


def test_listed_names_are_those_of_the_same_folder_on_disk(store, opened, files):
    names = [
        f"set/{a}/{b}.png" for a in ("a b", "a!", "C#", "é", "z", "5%41") for b in ("é", "z", "x/y z", "%41?")
    ]
    files(*names)
    store.files.update({name: name.encode() for name in names})
    local, web = (
        opened(data={"type": "image_folder", "root": root}) for root in ("set", f"{store.url}/data/set")
    )
    assert web.classes == local.classes and web.labels.tolist() == local.labels.tolist()
    assert epoch(web, 1, {}) == epoch(local, 1, {})


def test_a_signed_url_is_sent_as_it_is(store):
    store.files.update({"a~b=.png": b"a", "é 100%.png": b"b"})
    signed = "/data/a%7Eb%3D.png?X-Amz-Credential=id%2Fday&X-Amz-Signature=a%2Bb%3d&size=2"
    assert Storage().fetch(store.url + signed)[0] == b"a"
    assert Storage().entry(store.url + signed).size == 1
    assert {path for _, path in store.requests} == {signed}
    assert redact(signed).endswith("?X-Amz-Credential=***&X-Amz-Signature=***&size=2")
    assert Storage().fetch(f"{store.url}/data/é 100%.png")[0] == b"b"


def test_macos_is_asked_for_its_proxies_once_and_in_a_new_process(monkeypatch):
    answers = [subprocess.CompletedProcess([], 0, b'[{"https": "http://127.0.0.1:1"}, ["*.local"]]')]
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: answers.pop())
    export_system_proxies()
    export_system_proxies()
    assert urllib.request.getproxies_environment()["https"] == "http://127.0.0.1:1"
    assert urllib.request.proxy_bypass_environment("nas.local")


@both
def test_an_archive_at_a_url_is_read_with_one_request_a_sample(store, opened, tar_bytes, scheme):
    store.files["d.tar"] = tar_bytes([("d/a b/1.png", b"one"), ("d/c%20/2.png", b"two")])
    root, options = f"{store.root(scheme)}/d.tar", store.options(scheme)
    source = opened(data={"type": "image_folder", "root": root, "storage_options": options})
    store.take()
    held = {}
    assert run_in_subprocess(lambda: epoch(source, 1, held) + epoch(source, 2, held)) == [b"one", b"two"] * 2
    assert source.classes == ["a b", "c%20"] and store.take() == ["GET"] * 2
