import os
import re
import resource
import signal
import sys

import pytest

from loader_server.runtime.inputs.records import is_being_written
from tests.cli.running import call, running, write_config
from tests.kit import (
    ROOT,
    InProcess,
    command_line,
    folder_dataset,
    make_folder,
    one_dataset,
    picture,
    run_python,
    wait_until,
)


def config_for(folder, photos, **cache):
    return write_config(folder, one_dataset(folder_dataset(photos), cache={"dir": "store", **cache}))


def prepare(config):
    done = command_line("prepare", "--config", config)
    assert done.returncode == 0, done.stderr
    return tuple(map(int, re.search(r"(\d+) added, (\d+) already", done.stdout).groups())), done.stdout


def test_what_is_prepared_is_served_from_the_disk_with_the_same_pixels(tmp_path, photos, patient):
    assert prepare(config_for(tmp_path, photos))[0] == (100, 0)
    stored = InProcess(folder_dataset(photos), cache={"dir": str(tmp_path / "store")})
    pairs = zip(stored.samples(), InProcess(folder_dataset(photos)).samples(), strict=True)
    assert all(ours[0].equal(plain[0]) for ours, plain in pairs)
    assert stored.registry.counts.disk_hits == 100


def test_a_second_run_does_only_changed_files_and_names_the_unreadable(tmp_path):
    photos = make_folder(tmp_path / "photos", 6)
    picture(20, 20).save(photos / "class0" / "drawing.png")
    (photos / "class1" / "empty.jpg").touch()
    counts, text = prepare(config := config_for(tmp_path, photos))
    assert counts == (7, 0) and "empty.jpg is empty" in text
    picture(50, 50).save(photos / "class0" / "00000.jpg")
    assert prepare(config)[0] == (1, 6)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_can_be_stopped_and_continued(tmp_path, number):
    config = config_for(tmp_path, make_folder(tmp_path / "photos", 1, classes=1, size=(100, 120)))
    for copy in range(99):
        (tmp_path / "photos" / "class0" / f"copy{copy}.jpg").symlink_to("00000.jpg")
    spares = [tmp_path / "photos" / "class0" / f"spare{copy}.jpg" for copy in range(5000)]
    for spare in spares:  # So much work that the signal comes first, however late this process is run.
        spare.symlink_to("00000.jpg")
    with running("prepare", "--config", config) as process:
        wait_until(lambda: any(any(index.read_bytes()) for index in tmp_path.glob("store/*/index")))
        process.send_signal(number)
        errors = process.communicate(timeout=20)[1]  # Ends only once the workers have, too.
    if number == signal.SIGINT:
        assert process.returncode == 130 and "same command" in errors and "Traceback" not in errors
    for spare in spares:
        spare.unlink()
    added, kept = prepare(config)[0]
    assert kept and added + kept == 100


def test_a_disk_that_takes_no_more_is_an_error_and_loses_nothing(tmp_path, photos):
    config = config_for(tmp_path, photos)
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, 1_500_000))  # noqa: E731
    done = command_line("prepare", "--config", config, preexec_fn=limit)
    assert done.returncode == 1 and f"Cannot add to the disk cache in {tmp_path}/store" in done.stderr
    added, kept = prepare(config)[0]
    assert added and kept and added + kept == 100


def test_it_displaces_what_is_older_and_stops_when_the_cache_is_full(tmp_path, photos):
    (added, _), text = prepare(config_for(tmp_path, photos, disk="1MB"))
    assert 20 < added < 100 and "The cache is full" in text
    counts, text = prepare(config_for(tmp_path, make_folder(tmp_path / "new", 20), disk="1MB"))
    assert counts == (20, 0) and "full" not in text


def test_without_a_cache_folder_it_says_what_to_add(tmp_path, photos):
    result = call("prepare", "--config", write_config(tmp_path, one_dataset(folder_dataset(photos))))
    assert result.exit_code == 1 and "cache: {dir: FOLDER}" in result.stderr


def test_a_users_dataset_is_prepared_and_served_from_the_disk(tmp_path, photos):
    (tmp_path / "mine.py").write_text(
        "import pathlib, random, numpy, PIL.Image\n"
        "class Photos:\n"
        "    def __init__(self, root): self.paths = sorted(pathlib.Path(root).rglob('*.jpg'))[:20]\n"
        "    def __len__(self): return len(self.paths)\n"
        "    def __getitem__(self, index):\n"
        "        image, top = PIL.Image.open(self.paths[index]).convert('RGB'), random.randrange(20)\n"
        "        return numpy.array(image.crop((3, top, 43, top + 30)))\n"
    )
    wait_until(lambda: not any(map(is_being_written, photos.rglob("*.jpg"))))
    source = {"type": "python", "factory": "mine:Photos", "kwargs": {"root": str(photos)}}
    config = write_config(tmp_path, one_dataset({"source": source}, cache={"dir": "store"}))
    assert prepare(config)[0] == (20, 0)
    script = """
        import numpy
        from loader_server.cache.disk import pacing
        from tests.kit import InProcess
        pacing._MOST_CREDIT = 30
        plain = InProcess({"source": SOURCE | {"optimize": "none"}}).samples(epoch=1)
        served = InProcess({"source": SOURCE}, cache={"dir": "store"})
        print(numpy.array_equal(served.samples(epoch=1), plain), served.registry.counts.disk_hits)
    """.replace("SOURCE", repr(source))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *sys.path]))}
    assert run_python(script, folder=tmp_path, cwd=tmp_path, env=environment) == "True 20\n"
