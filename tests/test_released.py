"""A config and checkpoints from release 5c72f6d still open, and resume at the same sample with the same bytes.

A failure here means that users' checkpoints would break. Fix the code, and leave tests/released/ as it is.
"""

import json

import pytest

import loader_server
from tests.released.record import CASES, HERE, describe, open_dataset, write_project

RECORDED = json.loads((HERE / "states.json").read_text())


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with loader_server.start(write_project(tmp_path_factory.mktemp("released"))) as server:
        yield server.address


@pytest.mark.parametrize("case", CASES)
def test_a_released_state_resumes_at_the_same_sample_with_the_same_bytes(case, address):
    name, ranks = CASES[case]
    for arguments, recorded in zip(ranks, RECORDED[case], strict=True):
        assert recorded["state"]["samples"] > 0 and recorded["following"]
        with open_dataset(address, name, arguments) as dataset:
            dataset.load_state_dict(recorded["state"])
            assert describe(dataset) == recorded["following"]


def test_a_released_state_from_two_ranks_resumes_on_one(address):
    first, second = RECORDED["two_ranks"]
    with open_dataset(address, "image_folder", {"shuffle": True}) as dataset:
        dataset.load_state_dict(first["state"])
        assert sorted(describe(dataset)) == sorted(first["following"] + second["following"])
