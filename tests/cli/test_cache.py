import json

from loader_client import RemoteDataset
from tests.cli.running import call, write_config
from tests.kit import folder_dataset, one_dataset, stream_digest, wait_until


def shown(*arguments):
    return json.loads(call("cache", "--json", *arguments).stdout)


def test_it_shows_and_clears_the_cache_under_a_running_server(serve, server, photos, tmp_path):
    def digest(address, epoch):
        with RemoteDataset(address, "train", batch_size=10, shuffle=True, seed=3) as data:
            data.set_epoch(epoch)
            return stream_digest(data)

    cache = {"dir": "cache", "disk": "50MB", "memory": 0}
    config = write_config(tmp_path, one_dataset(folder_dataset(photos), cache=cache))
    assert "holds no pixels" in call("cache", "-c", config).stdout and not (tmp_path / "cache").exists()
    running = serve(config)
    (tmp_path / "cache/mine.txt").write_text("mine")
    for epoch in (0, 5):
        assert digest(running.address, epoch) == digest(server.address, epoch)
        wait_until(lambda: shown("-c", config)["entries"] >= 100)
        assert "of at most 50.0 MB" in call("cache", "-c", config).stdout
        assert shown("--dir", tmp_path / "cache", "--clear")["cleared_bytes"] > 10**6
    running.close()
    assert shown("-c", config, "--clear")["bytes"] == 0
    assert sorted(path.name for path in (tmp_path / "cache").rglob("*") if path.is_file()) == [
        "ledger",
        "mine.txt",
    ]


def test_the_variable_names_the_folder_where_the_config_does_not(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "LOADER_SERVER_CACHE_DIR" in call("cache").stderr
    monkeypatch.setenv("LOADER_SERVER_CACHE_DIR", "scratch")
    assert shown()["dir"] == str(tmp_path / "scratch")
    for cache, folder in (
        ({}, "scratch"),
        ({"cache": {"memory": 0}}, "scratch"),
        ({"cache": {"dir": "a"}}, "a"),
    ):
        write_config(tmp_path, one_dataset(folder_dataset(photos), **cache))
        assert shown()["dir"] == str(tmp_path / folder)
