import re
import resource
import signal

import pytest

from tests.cli.running import call, running, write_config
from tests.kit import InProcess, command_line, folder_dataset, make_folder, one_dataset, picture, wait_until


def config_for(folder, photos):
    return write_config(folder, one_dataset(folder_dataset(photos), cache={"dir": "store"}))


def prepare(config):
    done = command_line("prepare", "--config", config)
    assert done.returncode == 0, done.stderr
    return tuple(map(int, re.search(r"(\d+) added, (\d+) already", done.stdout).groups())), done.stdout


def test_what_is_prepared_is_served_from_the_store_with_the_same_pixels(tmp_path, photos):
    assert prepare(config_for(tmp_path, photos))[0] == (100, 0)
    stored = InProcess(folder_dataset(photos), cache={"dir": str(tmp_path / "store")})
    pairs = zip(stored.samples(), InProcess(folder_dataset(photos)).samples(), strict=True)
    assert all(ours[0].equal(plain[0]) for ours, plain in pairs)
    assert stored.registry.counts.tile_hits == 100


def test_a_second_run_does_only_changed_files_and_names_the_unreadable(tmp_path):
    photos = make_folder(tmp_path / "photos", 6)
    picture(20, 20).save(photos / "class0" / "drawing.png")
    (photos / "class1" / "empty.jpg").touch()
    counts, text = prepare(config := config_for(tmp_path, photos))
    assert counts == (6, 0) and "1 will be read the ordinary way" in text and "empty.jpg is empty" in text
    picture(50, 50).save(photos / "class0" / "00000.jpg")
    assert prepare(config)[0] == (1, 5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_can_be_stopped_and_continued(tmp_path, number):
    config = config_for(tmp_path, make_folder(tmp_path / "photos", 1, classes=1, size=(300, 400)))
    for copy in range(299):
        (tmp_path / "photos" / "class0" / f"copy{copy}.jpg").symlink_to("00000.jpg")
    spares = [tmp_path / "photos" / "class0" / f"spare{copy}.jpg" for copy in range(5000)]
    for spare in spares:  # So much work that the signal comes first, however late this process is run.
        spare.symlink_to("00000.jpg")
    with running("prepare", "--config", config) as process:
        wait_until(lambda: any(log.stat().st_size for log in tmp_path.glob("store/tiles*/log")))
        process.send_signal(number)
        errors = process.communicate(timeout=20)[1]  # Ends only once the workers have, too.
    if number == signal.SIGINT:
        assert process.returncode == 130 and "same command" in errors and "Traceback" not in errors
    for spare in spares:
        spare.unlink()
    added, kept = prepare(config)[0]
    assert kept and added + kept == 300


def test_a_disk_that_takes_no_more_is_an_error_and_loses_nothing(tmp_path, photos):
    config = config_for(tmp_path, photos)
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # noqa: E731
    done = command_line("prepare", "--config", config, preexec_fn=limit)
    assert done.returncode == 1 and f"Cannot add to the tile store in {tmp_path}/store" in done.stderr
    added, kept = prepare(config)[0]
    assert added and kept and added + kept == 100


def test_without_a_cache_folder_it_says_what_to_add(tmp_path, photos):
    result = call("prepare", "--config", write_config(tmp_path, one_dataset(folder_dataset(photos))))
    assert result.exit_code == 1 and "cache: {dir: FOLDER}" in result.stderr
