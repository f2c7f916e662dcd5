import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader_protocol.hashing import digest
from loader_server.config.fields import by_type
from loader_server.config.model import CacheConfig, DatasetConfig, Settings
from loader_server.config.reader import MAX_BYTES, find_edit, read_config
from loader_server.errors import ServerError
from loader_server.pipeline.registry import DatasetRegistry
from loader_server.runtime.inputs.records import Inputs
from loader_server.sources.table import AnySource, parse_source
from tests.kit import ROOT, command_line

CLEAN = """\
workers: 2
cache:
  memory: 8GB
  dir: cache/é
datasets:
  train:
    source: {type: image_folder, root: photos}
    max_bad: 0.001
"""


@pytest.fixture
def read(tmp_path):
    def write_and_read(text):
        (tmp_path / "data.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_config(tmp_path / "data.yaml")

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "  \r\n\r\n"),
        "---\n" + CLEAN.rstrip(),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("8GB", "8 gb").replace(": 2", ': "2"'),
        CLEAN.replace("8GB", "8G"),
        CLEAN.replace("8GB", "8_000_000_000"),
        CLEAN.replace("cache/é", ".\\cache\\é\\"),
        CLEAN + "    transforms:\n",
        CLEAN.replace("    max_bad: 0.001", "    <<: {max_bad: 0.5}\n    max_bad: 0.001"),
    ],
)
def test_as_people_save_it(read, tmp_path, text):
    settings = read(text).settings
    assert settings.model_dump() == read(CLEAN).settings.model_dump()
    assert (settings.cache.memory, settings.cache.dir) == (8 * 10**9, str(tmp_path / "cache" / "é"))


def test_a_folder_named_after_a_day(read, tmp_path):
    assert read(CLEAN.replace("cache/é", "2024-01-31")).settings.cache.dir == str(tmp_path / "2024-01-31")


def test_variables_and_home(read, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("PLACE", "a: b")
    config = read(CLEAN.replace("cache/é", "~/${PLACE}").replace("photos", '"${PLACE}/$${PLACE}"'))
    assert config.settings.cache.dir == "/home/someone/a: b"
    assert config.settings.datasets["train"].source["root"] == "a: b/${PLACE}"
    assert config.variables == {"train": {"PLACE": digest("a: b")}}


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should hold keys"),
        (CLEAN.replace("workers", "wrokers"), "unknown key 'wrokers'. Did you mean 'workers'"),
        (CLEAN.replace("source", "sorce"), "datasets.train: unknown key 'sorce'. Did you mean 'source'"),
        (CLEAN + "workers: 3\n", "line 9: found duplicate key 'workers'"),
        (CLEAN + "    <<: {exif: ignore}\n    max_bad: 0.5\n", "line 10: found duplicate key 'max_bad'"),
        (CLEAN.replace("  memory", "\tmemory"), "line 3: found a tab"),
        (CLEAN.replace(": 2", ":\xa02"), "no-break space"),
        (CLEAN.replace("photos", '"C:\\Users"'), "single quotes"),
        (CLEAN.replace("photos", "${HOME}/photos"), "line 7.*in quotes"),
        (CLEAN.replace("cache/é", "*.tar"), "line 4.*in quotes"),
        (CLEAN.replace("cache/é", "${NOT_SET_ANYWHERE}"), "cache.dir uses .*, which is not set"),
        (CLEAN.replace("cache/é", "${HOME:-x}"), r"Write \$\{NAME\}"),
        (CLEAN.replace("cache/é", "''"), "cache.dir: should be a path"),
        (CLEAN.replace("8GB", "8"), "cache.memory: should be auto, 0, or a size"),
        (CLEAN.replace("8GB", "-1"), "cache.memory: should be auto, 0, or a size"),
        (CLEAN.replace(": 2", ": 0"), "workers: should be auto, or 1 to 1024"),
        (CLEAN + "address: localhost:5555\n", "tcp://HOST:PORT"),
        (CLEAN.encode("cp1252"), "not YAML in UTF-8"),
        (CLEAN.replace("8GB", "!!python/object/apply:os.getpid []"), "line 3"),
        ("datasets: &a {x: *a}", "contains itself"),
        pytest.param(BOMB, "more than the 1,000,000 values", id="aliases"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than the 4 MiB", id="large"),
    ],
)
def test_a_fault_is_named(read, text, message):
    with pytest.raises(ServerError, match=f"data.yaml: .*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"root": "a"}, ": the key 'type' is missing. Choose from: image_folder, manifest, tar"),
        ({"type": None}, ": the key 'type' is missing"),
        ({"type": "cocoa"}, ": unknown type 'cocoa'. Did you mean 'coco'"),
        ({"type": ["tar"]}, r": unknown type \['tar'\]"),
        ({"type": 7}, ": unknown type 7. Choose from"),
        ({"type": "tar"}, ": the key 'shards' is missing"),
        ({"type": "tar", "shard": "a"}, ": unknown key 'shard'. Did you mean 'shards'"),
        ({"type": "tar", "shards": ["a", ""]}, ".shards.1: should be a path"),
    ],
)
def test_a_fault_in_a_source_is_named_with_its_place(section, message, tmp_path):
    with pytest.raises(ServerError, match=f"^datasets.a.source{message}"):
        parse_source(section, "datasets.a.source", tmp_path)


pieces = st.sampled_from(
    [*"{}[]:,&*!?-'\"\n |>%", "<<", "null", "1", ".inf", "!!int ", "!!bool ", "!!set ", "~"]
)


@settings(max_examples=300)
@given(st.integers(0, len(CLEAN)), st.integers(0, 12), st.lists(pieces, max_size=4).map("".join))
def test_no_slip_gives_a_traceback(read, start, length, typed):
    with contextlib.suppress(ServerError):
        config = read(CLEAN[:start] + typed + CLEAN[start + length :])
        DatasetRegistry(config)
        assert config.settings.datasets


def test_only_an_edit_of_the_datasets_own_section_counts(read):
    config = read(CLEAN)
    read("# a remark\n" + CLEAN.replace("8GB", "0") + "  other: {source: {}}\n")
    assert not find_edit(config, "train", Inputs())
    read(CLEAN.replace("photos", "others"))
    assert "has been edited" in find_edit(config, "train", Inputs())


def test_the_docs_name_every_key():
    config, *pages = (
        (ROOT / f"docs/{name}.md").read_text() for name in ("config", "sources", "python-source")
    )
    sources = "".join(pages)
    for section in (Settings, CacheConfig, DatasetConfig):
        assert [key for key in section.model_fields if f"`{key}`" not in config] == []
    for kind in ("image_folder", "manifest", "tar", "parquet", "python"):
        assert [key for key in by_type(AnySource)[kind].model_fields if f"`{key}`" not in sources] == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_bad", "maxbad", "Did you mean 'max_bad'"),
        ("root", "rot", "Did you mean 'root'"),
        ("image_folder", "imagefolder", "Did you mean 'image_folder'"),
        ("photos", "absent", "cannot list the folder .*absent"),
        ("", "", "no images in .*photos"),
    ],
)
def test_the_command_gives_one_message(tmp_path, old, new, message):
    (tmp_path / "photos").mkdir()
    (tmp_path / "data.yaml").write_text(CLEAN.replace(old, new).replace("8GB", "0"))
    done = command_line("--config", tmp_path / "data.yaml")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(f"Error: .*data.yaml: datasets.train.*{message}.*\n", done.stderr), done.stderr
