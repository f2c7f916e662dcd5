"""Works out which sources would read a folder, and gives each of its files a place or a reason."""

import fnmatch
import json
import re
from collections.abc import Sequence
from pathlib import Path

from loader_server.cli.init.folders import find_folders
from loader_server.cli.init.inventory import Inventory, base_name, walk
from loader_server.cli.init.masks import Looks, find_masks
from loader_server.cli.init.objects import find_coco, find_yolo
from loader_server.cli.init.shards import find_shards, open_archives
from loader_server.cli.init.tables import find_tables
from loader_server.decode.extensions import way_to_serve
from loader_server.sources.storage.listing import is_image
from loader_server.sources.storage.selection import is_junk

_HARMLESS = {
    "documents and code": re.compile(
        r"(read_?me|licen[sc]e|copying|citation|notice|changelog|authors|requirements|makefile)([\W_].*)?"
        r"|.*\.(md|rst|pdf|html?|docx?|bib|py|ipynb|sh|m|log)",
        re.IGNORECASE,
    ),
    "sample submissions": re.compile(r".*submission.*", re.IGNORECASE),
    "caches and checksums": re.compile(
        r"thumbs\.db|desktop\.ini|dataset_infos?\.json|(md5|sha\d+)sums?(\.txt)?|.*\.(cache|md5|sha\d+)",
        re.IGNORECASE,
    ),
}


def survey(folder: Path, skipped: Sequence[str] = ()) -> Inventory:
    """`folder` may also be an archive. `skipped` holds patterns of files that the user does not need."""
    top, files = (folder, list(walk(folder))) if folder.is_dir() else (folder.parent, [folder.name])
    inventory = Inventory(top, files)
    _pass_over_harmless(inventory, skipped)
    inventory.files = list(inventory.unplaced)
    looks = Looks(top)
    find_coco(inventory)
    find_yolo(inventory)
    find_masks(inventory, looks)
    find_tables(inventory, looks)
    open_archives(inventory)
    _pass_over_harmless(inventory, skipped)
    find_shards(inventory)
    find_folders(inventory, looks)
    _find_class_names(inventory)
    for file, why in inventory.unplaced.items():
        inventory.unplaced[file] = why or way_to_serve("." + file.rpartition(".")[2].lower())
    order = ("train", "val", "test")
    inventory.datasets = dict(
        sorted(inventory.datasets.items(), key=lambda item: order.index(item[0].partition("_")[0]))
    )
    return inventory


def _pass_over_harmless(inventory: Inventory, skipped: Sequence[str]) -> None:
    inventory.pass_over("hidden files", [file for file in inventory.unplaced if is_junk(base_name(file))])
    for pattern in skipped:
        for each in (pattern, f"{pattern.rstrip('/')}/*", f"*/{pattern}"):
            inventory.pass_over("skipped as asked", fnmatch.filter(inventory.unplaced, each))
    others = [file for file in inventory.unplaced if not is_image(file)]
    stems = {file.rpartition(".")[0] for file in inventory.unplaced if is_image(file)} if others else set()
    others = [file for file in others if file.rpartition(".")[0] not in stems]
    for what, names in _HARMLESS.items():
        inventory.pass_over(what, [file for file in others if names.fullmatch(base_name(file))])


def _find_class_names(inventory: Inventory) -> None:
    """Lists of the classes that were found, or names for labels that are numbers."""
    if not inventory.datasets:
        return
    sources = [each.source for each in inventory.datasets.values()]
    known = {name for each in sources if isinstance(each.get("classes"), list) for name in each["classes"]}
    for file in inventory.ending_in(".txt", ".csv", ".json", ".names")[:20]:
        text = inventory.text(file, 1 << 24)
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        if known and known <= {*lines, *re.split(r'[\s,"]+', text), *text.split('"')}:
            if inventory.by_stem.keys().isdisjoint(
                set(re.split(r"[\s,./]+", text)) - known - set("0123456789")
            ):
                inventory.pass_over("lists of the classes", [file])
        elif not known and re.search("class|label|names|map", base_name(file), re.IGNORECASE):
            numbered = [each for each in sources if each["type"] == "segmentation" or "label_column" in each]
            names = _numbered(text) if file.endswith(".json") else lines if "," not in text else []
            is_names = (
                all(re.search(r"[^\W\d]", name) for name in names) and len(set(names)) == len(names) > 1
            )
            if (
                numbered
                and is_names
                and not any("label_map" in each or "classes" in each for each in numbered)
            ):
                inventory.use([file])
                for each in numbered:
                    each["classes"] = names


def _numbered(text: str) -> list[str]:
    try:
        names = json.loads(text)
        return [str(names[str(number)]) for number in range(len(names))]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
