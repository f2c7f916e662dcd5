import enum
import hashlib
import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from loader_client import RemoteDataset
from loader_server.config.identity import identity
from loader_server.sources.base import SampleKey
from tests.kit import InProcess, one_dataset


class Split(enum.IntEnum):
    TRAIN = 1


@dataclass(repr=False)
class Holder:
    value: object


def values():
    long = np.arange(5000)
    holed = np.where(long == 2500, 0, long)
    plain = [
        1,
        1.0,
        True,
        "1",
        b"1",
        Split.TRAIN,
        Path("1"),
        {1},
        [1],
        {1: 2},
        {"1": 2},
        None,
        "None",
        abs,
        len,
    ]
    arrays = [
        long,
        holed,
        long.reshape(50, 100),
        long.view(np.float64),
        np.float64(0.1 + 0.2),
        np.float64(0.3),
    ]
    tensors = [torch.tensor(long), torch.tensor(holed), torch.ones(3, dtype=torch.bfloat16), torch.tensor(1)]
    each = [*plain, *arrays, *tensors, np.array(["a", None]), range(3), {"a", "b", "c"}]
    return [*each, *map(Holder, each)]


def test_different_values_differ_and_equal_ones_do_not():
    identities = list(map(identity, values()))
    assert len(set(identities)) == len(identities)
    assert list(map(identity, pickle.loads(pickle.dumps(values())))) == identities


def test_a_value_may_hold_itself():
    one, other = Holder(None), Holder(None)
    one.value, other.value = one, other
    assert identity(one) == identity(other) != identity(Holder(None))


def listed(ids):
    return ids.tolist()


def test_folds_with_long_arrays_have_sources_and_fingerprints_of_their_own():
    folds = [np.delete(np.arange(5000), slice(start, start + 1000)) for start in (1000, 2000)]
    sources = [{"type": "python", "factory": listed, "kwargs": {"ids": ids}} for ids in folds]
    registry = InProcess({"source": sources[0]}, more={"other": {"source": sources[1]}}).registry
    first, second = registry.source("train"), registry.source("other")
    assert [each.read(SampleKey(1000, 0, 0), None).fields["value"].value for each in (first, second)] == [
        2000,
        1000,
    ]
    assert first.fingerprint != second.fingerprint


def test_a_checkpoint_that_knew_an_array_by_its_text_still_loads(serve):
    source = {"type": "python", "factory": listed, "kwargs": {"ids": np.arange(9)}}
    with RemoteDataset(serve(one_dataset({"source": source})).address, batch_size=9) as data:
        text = json.dumps([f"{__name__}:listed", [["ids", "[0 1 2 3 4 5 6 7 8]"]], [9, [], [], None]])
        old = {
            **data.state_dict(),
            "samples": 5,
            "fingerprint": hashlib.sha256(text.encode()).hexdigest()[:16],
        }
        data.load_state_dict(old)
        assert [batch.tolist() for batch in data] == [[5, 6, 7, 8]]
