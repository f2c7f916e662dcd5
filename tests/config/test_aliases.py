"""A small file must not be able to stand for a huge one."""

import pytest

from loader_server.config.reader import read_config
from loader_server.errors import ServerError


def levels(first, template, count=12, aliases=9):
    rows = (f"a{n}: &a{n} " + template % ", ".join([f"*a{n - 1}"] * aliases) for n in range(1, count))
    return "\n".join([f"a0: &a0 {first}", *rows])


BOMBS = {
    "merge keys": levels("{x: 1}", "{<<: [%s]}"),
    "merges of nothing": levels("{}", "{<<: [%s]}"),
    "lists": levels("[x]", "[%s]"),
    "keys": levels("[x]", "{? [%s] : 1}"),
    "pairs": levels("[x]", "!!pairs [k: [%s]]"),
    "long text": levels("x" * 20_000, "[%s]", count=5, aliases=10),
    "a long variable": levels("'${LONG}'", "[%s]", count=5, aliases=10),
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_file_that_stands_for_too_much_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("LONG", "x" * 20_000)
    (tmp_path / "data.yaml").write_text(BOMBS[kind])
    with pytest.raises(ServerError, match=r"data.yaml: it holds more than the 1,000,000 values"):
        read_config(tmp_path / "data.yaml")


@pytest.mark.parametrize("text", ["a: &a {<<: *a}", "a: &a [*a]"])
def test_a_file_that_contains_itself_is_refused(tmp_path, text):
    (tmp_path / "data.yaml").write_text(text)
    with pytest.raises(ServerError, match="contains itself"):
        read_config(tmp_path / "data.yaml")


def test_ordinary_merges_keep_their_order_of_precedence(tmp_path):
    (tmp_path / "data.yaml").write_text("""
datasets:
  a: &a {source: {root: a}, max_bad: 0.1, exif: ignore}
  b: &b {<<: *a, max_bad: 0.2}
  c: {<<: [*b, *a], source: {root: c}}
""")
    merged = read_config(tmp_path / "data.yaml").settings.datasets["c"]
    assert (merged.source, merged.max_bad, merged.exif) == ({"root": "c"}, 0.2, "ignore")
