import functools
import json
import re

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from loader_server.config.fields import by_type
from loader_server.sources.table import AnySource
from loader_server.transforms.table import TRANSFORMS
from tests.cli.running import call
from tests.kit import ROOT

GOOD = """
workers: ${CORES}
cache: {memory: 8 GB, window: 0, dir: /scratch}
datasets:
  train:
    source: {type: image_folder, root: photos}
    params: {size: [8, 9], p: {default: 0.5, min: 0, max: 1}}
    transforms:
      - Resize: {param: size}
      - ColorJitter: {saturation: [0, {param: p}], hue: {param: p}}
      - RandomGrayscale: {p: {param: p}}
      - RandomErasing: {scale: [0, {param: p}]}
      - RandomResizedCrop: {size: 224, interpolation: BICUBIC}
      - RandomHorizontalFlip
      - Resize: 256
      - RandomApply: {p: 0.8, transforms: [{ColorJitter: {brightness: 0.4}}]}
      - ElasticTransform: {alpha: 20}
      - RandomAutocontrast: {p: 1, deterministic: true}
      - TimmRandAugment: {policy: rand-m9, interpolation: random}
      - {factory: "mine:transform", kwargs: {strength: 2}}
      - Views: {each: [[ToTensor], [{CenterCrop: {size: [3, 4]}}]]}
      - Normalize: {mean: 0.5, std: [0.2, 0.2, 0.2]}
  pairs:
    source: {type: segmentation, images: a, masks: b}
    transforms:
  shards:
    source: {type: tar, shards: "train-*.tar"}
    on_error: replace
"""


@functools.cache
def config_schema():
    return json.loads(call("schema").stdout)


def errors(text):
    document = json.loads(json.dumps(YAML(typ="safe").load(text)))
    return [error.message for error in Draft202012Validator(config_schema()).iter_errors(document)]


def test_the_committed_schema_is_current():
    fix = "run: loader-server schema > docs/config.schema.json"
    assert json.loads((ROOT / "docs/config.schema.json").read_text()) == config_schema(), fix


def test_it_is_a_schema_with_every_source_and_transform():
    Draft202012Validator.check_schema(schema := config_schema())
    assert {*TRANSFORMS, *(spec.__name__ for spec in by_type(AnySource).values())} <= set(schema["$defs"])


def test_every_way_to_write_a_config_passes():
    assert errors(GOOD) == []


def test_the_configs_in_the_docs_pass():
    pages = [page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]
    blocks = [block for page in pages for block in re.findall(r"^```yaml\n(.*?)^```", page, re.S | re.M)]
    configs = [block for block in blocks if re.search("^datasets:\n +\\w", block, re.M)]
    assert configs and [errors(config) for config in configs] == [[]] * len(configs)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("workers", "worker"),
        ("${CORES}", "many"),
        ("root", "rot"),
        ("image_folder", "folder"),
        ("size: 224", "sise: 224"),
        ("brightness", "brightnes"),
        ("p: 0.8", "p: 8"),
        ("replace", "skip"),
    ],
)
def test_mistakes_are_marked(right, wrong):
    assert errors(GOOD.replace(right, wrong))
