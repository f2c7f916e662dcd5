"""What a trainer is told when it cannot have what it asks for."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from loader_client import LoaderError, LoaderTimeout, RemoteDataset, SampleError
from tests.kit import folder_dataset, make_folder, one_dataset, stream_digest, wait_until
from tests.server.peers import Command, write_config


@pytest.fixture(scope="module")
def running(tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp("project")
    make_folder(folder / "damaged", 12, classes=1)
    datasets = {"train": folder_dataset("${PHOTOS}"), "damaged": folder_dataset("damaged")}
    config = write_config(folder, {"workers": 2, "cache": {"memory": 0}, "datasets": datasets})
    with Command(config, PHOTOS=str(photos)) as command:
        yield command.ready()


def test_without_a_server_it_says_that_it_waits_and_goes_on_when_one_comes(tmp_path, photos, caplog):
    config = write_config(tmp_path, one_dataset(folder_dataset(photos), workers=1))
    advice = f"no server answers. Start one with: loader-server --config {config}"
    with RemoteDataset(config, batch_size=10, timeout=60) as patient, ThreadPoolExecutor(1) as pool:
        batches = pool.submit(list, patient)
        with pytest.raises(LoaderTimeout, match=r"Waited 0\.5 s.*raise timeout=") as caught:
            len(RemoteDataset(config, batch_size=10, timeout=0.5))
        assert advice in str(caught.value)
        wait_until(lambda: "Waiting for loader-server" in caplog.text and advice in caplog.text)
        with Command(config):
            assert len(batches.result()) == 10
    assert caplog.text.count("Waiting for") == 1


@pytest.mark.parametrize(
    ("server_argument", "problem"),
    [
        ("absent.yaml", "There is no config file"),
        ("127.0.0.1:1", "tcp://HOST:5555"),
        ("tcp://127.0.0.1", "not an address"),
    ],
)
def test_a_mistyped_server_is_refused_at_once(server_argument, problem):
    with pytest.raises(LoaderError, match=problem):
        len(RemoteDataset(server_argument, batch_size=1, timeout=30))


def test_an_unknown_or_unnamed_dataset(running):
    with pytest.raises(LoaderError, match=r"no dataset 'trian'\. Did you mean 'train'"):
        len(RemoteDataset(running.config, "trian", batch_size=1))
    with pytest.raises(LoaderError, match="name one: train, damaged"):
        len(RemoteDataset(running.config, batch_size=1))


def test_an_edit_turns_away_only_new_trainers_of_that_dataset(running):
    text = running.config.read_text()
    midway = RemoteDataset(running.config, "train", batch_size=50)
    assert len(list(midway)) == 2
    midway.close()
    try:
        running.config.write_text(f"# A comment is no edit.\n{text}")
        assert len(RemoteDataset(running.config, "train", batch_size=50)) == 2
        running.config.write_text(text.replace("32", "48", 1))
        with pytest.raises(LoaderError, match=r"'train' in .*data\.yaml has been edited.*Restart the server"):
            len(RemoteDataset(running.config, "train", batch_size=50))
        assert len(RemoteDataset(running.config, "damaged", batch_size=6)) == 2
        assert [images.shape[-1] for images, _ in midway] == [32, 32]
    finally:
        running.config.write_text(text)


def test_another_value_of_a_variable(running, monkeypatch, photos):
    monkeypatch.setenv("PHOTOS", "/elsewhere")
    with pytest.raises(LoaderError, match=r"uses \$\{PHOTOS\}, which is '/elsewhere' here.*Restart"):
        len(RemoteDataset(running.config, "train", batch_size=50))
    assert len(RemoteDataset(running.config, "damaged", batch_size=6)) == 2
    monkeypatch.setenv("PHOTOS", str(photos))
    assert len(RemoteDataset(running.config, "train", batch_size=50)) == 2


def test_an_undecodable_file_fails_only_the_batch_that_holds_it(running, tmp_path):
    def damaged(**options):
        return RemoteDataset(running.config, "damaged", batch_size=4, **options)

    whole, first_five = stream_digest(damaged()), stream_digest(damaged(indices=range(5)))
    path = running.config.parent / "damaged" / "class0" / "00005.jpg"
    shutil.copy(path, tmp_path / "good")
    path.write_bytes(b"not a picture")
    asking, bystander = iter(damaged(seed=0, prefetch_batches=1)), damaged(indices=range(5))
    assert len(next(asking)[0]) == 4
    with pytest.raises(SampleError, match=rf"damaged: {path} .*Fix or remove it, or set on_error: replace"):
        next(asking)
    assert stream_digest(bystander) == first_five
    shutil.copy(tmp_path / "good", path)
    assert stream_digest(damaged()) == whole
