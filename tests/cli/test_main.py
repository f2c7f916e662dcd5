import subprocess
import sys

import pytest

from loader_server.cli.main import SUBCOMMANDS
from tests.cli.running import call, write_config
from tests.kit import folder_dataset, one_dataset


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_each_command_is_listed_with_the_first_line_of_its_help(name):
    summary = call(name, "--help").stdout.split("\n\n")[1].strip()
    assert [name, summary] in [line.split(maxsplit=1) for line in call("--help").stdout.splitlines()]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "loader_server", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "click" in imported and "torch" not in imported


@pytest.mark.parametrize("words", [["check"], ["prepare"], ["cache"], ["preview"], ["run", "true"]])
def test_a_missing_config_is_one_line(words, tmp_path):
    result = call(words[0], "--config", tmp_path / "gone.yaml", *words[1:])
    assert result.exit_code == 1
    assert result.stderr == f"Error: {tmp_path}/gone.yaml: cannot read it: No such file or directory.\n"


@pytest.mark.parametrize("name", ["prepare", "preview"])
def test_a_misspelt_dataset_gets_the_nearest_name(name, tmp_path, photos):
    result = call(name, "trian", "--config", write_config(tmp_path, one_dataset(folder_dataset(photos))))
    assert result.exit_code == 1 and "Did you mean 'train'?" in result.stderr
