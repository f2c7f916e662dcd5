import re

from tests.cli.running import write_config
from tests.kit import InProcess, command_line, encoded, folder_dataset, make_folder, one_dataset, picture

TROUBLE = """
import os, signal, time

class Trouble:
    def __len__(self):
        return 80

    def __getitem__(self, index):
        if index == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        if index == 4 and not os.path.exists("killed once"):
            open("killed once", "x").close()
            os.kill(os.getpid(), signal.SIGKILL)
        if index == 40:
            time.sleep(1000)
        return 1 / (index - 79)
"""


def check(folder, config):
    return command_line("check", "--config", write_config(folder, config))


def test_good_data_gets_its_classes_and_sizes(tmp_path, photos):
    config = {"datasets": {"train": folder_dataset(photos), "ragged": folder_dataset(photos, [])}}
    done = check(tmp_path, config)
    assert done.returncode == 0, done.stderr
    train, ragged = done.stdout.split("ragged: ")
    assert "train: 100 samples, none bad" in train
    assert re.findall(r"(\d+)  (class\d)", train) == [("34", "class0"), ("33", "class1"), ("33", "class2")]
    assert "smallest 70 x 60" in train and "largest 114 x 116" in train and "all [3, 32, 32]" in train
    assert "45 shapes" in ragged and "To be stacked" in ragged


def test_each_bad_file_is_named_even_one_that_a_server_would_pass(tmp_path):
    photos = make_folder(tmp_path / "photos", 9)
    whole = encoded(picture(200, 200))
    files = {"empty.jpg": b"", "cut.jpg": whole[:2000], "text\x1b[2J.png": b"hello"}
    files["hole.jpg"] = whole[:3000] + whole[-2:]
    for name, data in files.items():
        (photos / "class0" / name).write_bytes(data)
    served = InProcess(folder_dataset(photos))
    hole = next(index for index in range(13) if served.source.name(index).endswith("hole.jpg"))
    assert served.samples([hole])[0][0].shape == (3, 32, 32)

    done = check(tmp_path, one_dataset(folder_dataset(photos, on_error="replace")))
    assert done.returncode == 1 and "train: 13 samples, 4 bad" in done.stdout
    named = re.findall(r"bad: .*/class0/(\S+) is", done.stdout)
    assert named == ["cut.jpg", "empty.jpg", "hole.jpg", r"text\x1b[2J.png"]


def test_samples_that_crash_hang_or_raise_are_named_and_the_rest_are_read(tmp_path):
    (tmp_path / "trouble.py").write_text(TROUBLE)
    source = {"type": "python", "factory": "trouble:Trouble"}
    done = check(tmp_path, one_dataset({"source": source}, sample_timeout=1.5))
    assert done.returncode == 1 and "train: 80 samples, 3 bad" in done.stdout, done.stderr
    for text in ("sample 3 crashed its worker", "sample 40 hung", "sample 79 raised ZeroDivisionError"):
        assert text in done.stdout
    assert (tmp_path / "killed once").exists()
