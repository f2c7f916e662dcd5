"""What a sample holds arrives with its type, or is refused with a reason."""

import copy
import dataclasses
import enum
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, namedtuple
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2

from loader_client import LoaderError
from loader_client.deliver.lookalikes import branch
from loader_protocol.codec import ProtocolError
from loader_protocol.samples import Layout
from loader_server.errors import ServerError
from loader_server.pipeline.flatten import flatten
from tests.client.batches import contents, deliver

Pair = namedtuple("Pair", "left right")
Animal = enum.IntEnum("Animal", "CAT DOG")
Sharding = enum.StrEnum("Split", "TRAIN VAL")
Access = enum.IntFlag("Access", "READ WRITE")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    image: object
    label: object


class Depth(tv_tensors.Image):
    pass


def boxes(n=0, **options):
    return tv_tensors.BoundingBoxes(
        [[1.0, 2, 3, 4 + n]], **{"format": "XYXY", "canvas_size": (8, 9), **options}
    )


TV_TENSORS = {
    "image": lambda n: tv_tensors.Image(torch.full((3, 8, 9), n, dtype=torch.uint8)),
    "mask": lambda n: tv_tensors.Mask(torch.full((8, 9), n)),
    "video": lambda n: tv_tensors.Video(torch.full((2, 3, 8, 9), n, dtype=torch.bfloat16)),
    "boxes": lambda n: boxes(n, format="CXCYWH", clamping_mode="hard"),
    "unclamped boxes": lambda n: boxes(n, clamping_mode=None),
    "keypoints": lambda n: tv_tensors.KeyPoints([[n, 2]], canvas_size=(8, 9)),
}
COLLATED_BY_TORCH = {
    **TV_TENSORS,
    "int enum": lambda n: Animal(n % 2 + 1),
    "text enum": lambda n: [list(Sharding)[n % 2]],
    "flags": lambda n: Access(n % 3 + 1),
    "ordered": lambda n: OrderedDict(b=n, a="x"),
    "defaults": lambda n: defaultdict(list, a=n),
    "numpy": lambda n: (np.float32(n), np.uint8(n), np.array(n)),
}
KEPT = {
    **COLLATED_BY_TORCH,
    "dataclass": lambda n: Record(boxes(n), Pair(n, None)),
    "paths": lambda n: [Path(f"a/{n}\udcff.jpg"), PurePosixPath("b"), PureWindowsPath("C:/c")],
    "counter": lambda n: Counter(a=n),
    "numbers": lambda n: (2**63 - 1, -(2**63), np.uint64(2**64 - 1), n + 1j, True),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_collate_fn_gets_what_the_dataset_returned(name):
    samples = [KEPT[name](n) for n in range(3)]
    arrived = deliver(samples, collate_fn=list)
    assert contents(arrived) == contents(samples)
    assert contents(pickle.loads(pickle.dumps(arrived))) == contents(samples)


@settings(max_examples=60)
@given(
    st.lists(
        st.recursive(
            st.builds(lambda name, n: KEPT[name](n), st.sampled_from(list(KEPT)), st.integers(0, 3)),
            lambda inner: (
                st.lists(inner, max_size=2)
                | st.builds(Record, inner, inner)
                | st.dictionaries(st.text(max_size=1), inner, max_size=2)
            ),
            max_leaves=5,
        ),
        min_size=1,
        max_size=3,
    )
)
def test_any_nesting_arrives_as_it_was(samples):
    assert contents(deliver(samples, collate_fn=list)) == contents(samples)


@pytest.mark.parametrize("return_type", ["Tensor", "TVTensor"])
@pytest.mark.parametrize("name", COLLATED_BY_TORCH)
def test_default_collation_gives_what_a_dataloader_gives(name, return_type):
    samples = [COLLATED_BY_TORCH[name](n) for n in range(3)]
    with tv_tensors.set_return_type(return_type):
        ours, [theirs] = deliver(samples), DataLoader(samples, 3)
    assert contents(ours) == contents(theirs)
    assert contents(deliver(samples, collate_fn=default_collate)) == contents(default_collate(samples))


def test_a_later_flip_takes_the_boxes_along():
    sample = {name: make(1) for name, make in TV_TENSORS.items()}
    del sample["unclamped boxes"]
    flip = v2.RandomHorizontalFlip(1)
    [flipped] = deliver([sample], collate_fn=lambda samples: list(map(flip, samples)))
    assert contents(flipped) == contents(flip(sample))
    assert not torch.equal(flipped["boxes"], sample["boxes"])


def test_a_stack_of_boxes_never_takes_the_canvas_of_only_one():
    samples = [boxes(), boxes(canvas_size=(20, 30))]
    assert type(deliver(samples)) is torch.Tensor
    with tv_tensors.set_return_type("TVTensor"), pytest.raises(LoaderError, match=r"\(20, 30\).* at index 1"):
        deliver(samples)


def test_dataclasses_are_collated_by_field_and_paths_are_listed():
    batch = deliver([Record(torch.full((2,), n), Path(str(n)) if n else None) for n in range(2)])
    assert contents(batch) == contents(Record(torch.tensor([[0, 0], [1, 1]]), [None, Path("1")]))
    assert contents(copy.deepcopy(batch)) == contents(batch)
    assert dataclasses.replace(batch, label=7).label == 7


def test_attributes_that_a_dataclass_sets_itself_arrive():
    @dataclasses.dataclass
    class Sized:
        side: int

        def __post_init__(self):
            self.area = self.side**2

    assert deliver([Sized(2), Sized(3)]).area.tolist() == [4, 9]


def test_an_enum_equals_the_users_own():
    [(animal, split)] = deliver([(Animal.DOG, Sharding.VAL)], collate_fn=list)
    assert {animal: 1, split: 2} == {Animal.DOG: 1, Sharding.VAL: 2}
    assert (f"{animal}", f"{split}") == ("2", "val")


def test_the_index_joins_a_dict_of_any_class():
    batch = deliver([OrderedDict(a=1)], with_index=True)
    assert contents(batch) == contents(OrderedDict(a=torch.tensor([1]), index=torch.tensor([0])))


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: 2**63, "int64 cannot hold"),
        (lambda: -(10**5000), "int64 cannot hold"),
        (lambda: {2**64: 1}, "64-bit numbers as keys"),
        (lambda: {1, 2}, "holds a set"),
        (lambda: Record, "holds a type"),
        (lambda: enum.Enum("Colour", "RED").RED, "make Colour an IntEnum"),
        (lambda: torch.eye(2).to_sparse(), "to_dense"),
        (lambda: torch.eye(2).to_sparse_csr(), "to_dense"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "unbind"),
        (lambda: torch.ones(2).to(torch.float8_e5m2), "float8_e5m2"),
        (lambda: torch.ones(2, device="meta"), "on meta"),
        (lambda: np.ma.masked_equal([1, 2], 1), "mask would be lost"),
        (cycle, "holds itself"),
    ],
)
def test_what_cannot_arrive_whole_is_refused(make, message):
    with pytest.raises(ServerError, match=message):
        deliver([(1, make())])


def test_the_deepest_sample_that_is_allowed_arrives():
    sample = boxes()
    for _ in range(64):
        sample = [sample]
    assert contents(deliver([sample], collate_fn=list)) == contents([sample])
    assert contents(deliver([sample])) == contents(default_collate([sample]))


def test_a_name_from_the_server_is_only_a_name():
    assert type(branch(Layout("dict", name="shelve.open"), [])) is dict
    assert branch(Layout("path", name="os.remove"), ["a"]) == Path("a")
    for name, metadata in ("set_return_type", {}), ("Mask", {"__class__": 1}):
        with pytest.raises(ProtocolError, match="is no tv_tensor"):
            branch(Layout("tv_tensor", name=name), [torch.ones(1), metadata])
    with pytest.raises(TypeError, match="identifiers"):
        branch(Layout("dataclass", name="A", keys=("a=print()",)), [1])


def test_a_trainer_without_torchvision_is_told_only_if_it_needs_it(monkeypatch):
    samples = [boxes()]
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.delitem(sys.modules, "torchvision.tv_tensors")
    assert deliver(samples).tolist() == [[[1, 2, 3, 4]]]
    with pytest.raises(LoaderError, match="Install the release of torchvision"):
        deliver(samples, collate_fn=list)


def test_another_subclass_of_tensor_arrives_plain_with_a_warning():
    with pytest.warns(UserWarning, match="holds a Depth, which arrives as a plain tensor"):
        assert flatten(Depth(torch.ones(1, 2, 2))).tree_spec[0] == "tensor"
