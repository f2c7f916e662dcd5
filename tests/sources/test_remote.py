"""Sources at URLs, against a real S3 server on loopback."""

import io
import socket
import subprocess
import sys
import threading
import urllib.request
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader_client import RemoteDataset
from loader_server.errors import ServerError
from loader_server.sources.storage.remote_files import IN_FLIGHT, Fetcher
from tests.kit import InProcess, wait_until

pytest.importorskip("s3fs")
pytest.importorskip("moto")

COUNT = 12


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def s3(dummy_aws, png, tar_bytes):
    """Gives a function that stores an object."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:

            def put(key, data=b""):
                headers = {"Content-Type": "application/octet-stream", "x-amz-acl": "public-read-write"}
                url = f"{endpoint}/data{urllib.request.quote(key)}"
                request = urllib.request.Request(url, data, headers, method="PUT")
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

            try:
                wait_until(lambda: listening(port), 60)
                fill(put, png, tar_bytes)
                put.source = lambda **keys: {**keys, "storage_options": {"endpoint_url": endpoint}}
                yield put
            finally:
                server.kill()


def fill(put, png, tar_bytes):
    put("")
    names = [f"{'ab'[n >= 6]}/é {n:02}.png" for n in range(COUNT)]
    for number, name in enumerate(names):
        put(f"/train/{name}", png(number))
    for name in ("train/a/", "train/.junk/x.png", "val/b/1.png"):
        put(f"/{name}", b"" if name.endswith("/") else png(1))
    put("/lists/all.csv", "".join(f"../train/{name},{name[0]}\n" for name in names).encode())
    for half, mode in enumerate(["w", "w:gz"]):
        pairs = [[(f"{n}.png", png(n)), (f"{n}.cls", b"%d" % half)] for n in range(6 * half, 6 * half + 6)]
        put(f"/shards/{half}.tar", tar_bytes([member for pair in pairs for member in pair], mode))
    file = io.BytesIO()
    pq.write_table(pa.table({"image": list(map(png, range(COUNT))), "label": [0] * 6 + [1] * 6}), file)
    put("/tables/0.parquet", file.getvalue())


def test_every_source_through_a_server(s3, serve, tmp_path):
    sources = {
        "folder": s3.source(type="image_folder", root="s3://data/train/"),
        "manifest": s3.source(type="manifest", path="s3://data/lists/all.csv"),
        "tar": s3.source(type="tar", shards="s3://data/shards/*.tar"),
        "parquet": s3.source(type="parquet", files="s3://data/tables"),
    }
    datasets = {name: {"source": source} for name, source in sources.items()}
    server = serve({"workers": 2, "cache": {"dir": tmp_path}, "datasets": datasets})
    for name in sources:
        with RemoteDataset(server.address, name, batch_size=COUNT, shuffle=True, with_index=True) as data:
            ((images, labels, indices),) = data
        assert images[:, 0, 0, 0].tolist() == indices.tolist(), name
        assert labels.tolist() == (indices >= 6).tolist(), name
    (fork_server,) = psutil.Process(server.pid).children()
    assert fork_server.num_threads() == 1


def test_val_keeps_the_numbers_of_the_training_set_beside_it(s3, opened):
    assert opened(val=s3.source(type="image_folder", root="s3://data/val")).labels.tolist() == [1]


def test_saved_versions_follow_the_object(s3, opened, png):
    def file_version():
        return opened("cache", data=s3.source(type="image_folder", root="s3://data/changing")).file_version(0)

    s3("/changing/1.png", png(1))
    first = file_version()
    assert file_version() == first
    s3("/changing/1.png", png(2))
    assert file_version() != first


def test_a_missing_object_is_a_bad_sample(s3, tmp_path):
    (tmp_path / "list.csv").write_text("path\ns3://data/val/b/1.png\ns3://data/gone.png\n")
    image, failure = InProcess({"source": s3.source(type="manifest", path=tmp_path / "list.csv")}).samples()
    assert image.shape == (3, 4, 4)
    assert failure.replaceable and "s3://data/gone.png cannot be read" in failure.message


def test_wrong_urls(s3, opened):
    with pytest.raises(ServerError, match="cannot list the folder s3://absent/x"):
        opened(data=s3.source(type="image_folder", root="s3://absent/x"))
    with pytest.raises(ServerError, match="no scheme 'nonesuch'"):
        opened(data={"type": "tar", "shards": "nonesuch://a.tar"})


def test_a_failing_web_server_does_not_make_samples_bad(tmp_path, png, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "a.png").write_bytes(png(5))
    (tmp_path / "list.csv").write_text("path\na.png\n")
    errors = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_error(errors.pop()) if errors else super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://127.0.0.1:{web.server_port}"
        pipeline = InProcess(
            {"source": {"type": "manifest", "path": tmp_path / "list.csv", "root": root}}, sample_timeout=0.6
        )
        errors += [503] * 2
        assert pipeline.samples()[0].unique().tolist() == [5]
        errors += [503] * 1000
        assert not pipeline.samples()[0].replaceable
        web.shutdown()


def test_reads_overlap_and_stay_bounded():
    together, started = threading.Barrier(IN_FLIGHT, timeout=20), []

    def read(index):
        started.append(index)
        if len(started) <= IN_FLIGHT:
            together.wait()
        return b"%d" % index

    fetcher = Fetcher(read)
    fetcher.expect(range(1000))
    assert fetcher.get(0) == b"0"
    assert max(started) <= IN_FLIGHT
    assert [fetcher.get(index) for index in (1, 5, 2, 6, 999)] == [b"1", b"5", b"2", b"6", b"999"]
