import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.cli.running import call, running, write_config
from tests.kit import alive, command_line, folder_dataset, one_dataset, wait_until

WAITS = 'trap "exit 42" TERM INT; echo "$LOADER_SERVER_SOCKET_DIR"; while :; do sleep 0.05; done'


@pytest.fixture
def config(tmp_path, photos):
    return write_config(tmp_path, one_dataset(folder_dataset(photos), workers=1))


def test_the_command_finds_the_server_by_its_config_and_gives_its_exit_code(config):
    script = (
        "import sys, loader_client; print(len(list(loader_client.RemoteDataset(sys.argv[1], batch_size=10))),"
        " input(), sys.argv[2]); sys.exit(7)"
    )
    done = command_line(
        "run", "-c", config, "--", sys.executable, "-c", script, config, "--help", input="typed"
    )
    assert (done.returncode, done.stdout) == (7, "10 typed --help\n"), done.stderr


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 42), (signal.SIGINT, 42), (signal.SIGKILL, -9)]
)
def test_signals_reach_the_command_and_nothing_is_left(config, number, code):
    with running("run", "--config", config, "sh", "-c", WAITS) as process:
        sockets = Path(process.stdout.readline().strip())
        family = psutil.Process(process.pid).children(recursive=True)
        assert len(family) >= 3 and list(sockets.rglob("*.sock"))
        process.send_signal(number)
        assert process.wait(20) == code
        wait_until(lambda: not sockets.exists() and not any(map(alive, family)))


def test_two_runs_of_one_config_do_not_collide_and_status_finds_both(config):
    words = ("run", "--config", config, "sh", "-c", WAITS)
    with running(*words) as one, running(*words) as other:
        assert len({one.stdout.readline(), other.stdout.readline()} - {""}) == 2
        reading = json.loads(call("status", "--config", config, "--json", "--interval", 0.05).stdout)
        assert len(reading["servers"]) == 2


def test_a_command_that_cannot_run_has_a_shells_exit_code(config):
    before = set(os.listdir(os.environ["LOADER_SERVER_SOCKET_DIR"]))
    assert command_line("run", "--config", config, "no-such-command").returncode == 127
    assert command_line("run", "--config", config, config).returncode == 126
    assert set(os.listdir(os.environ["LOADER_SERVER_SOCKET_DIR"])) <= before


def test_the_command_does_not_start_if_the_server_cannot(tmp_path):
    config = write_config(tmp_path, one_dataset(folder_dataset(tmp_path / "gone")))
    done = command_line("run", "--config", config, "echo", "started")
    assert (done.returncode, done.stdout) == (1, "") and "gone" in done.stderr
