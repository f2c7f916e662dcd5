import numpy as np
import pytest

from loader_server.cache.fields import pack_fields, unpack_fields
from loader_server.sample.boxes import Boxes
from loader_server.sample.field import Value
from loader_server.sample.keypoints import Keypoints
from loader_server.sample.mask import Mask
from loader_server.sample.remap import Remap


@pytest.mark.parametrize("count", [0, 3])
def test_fields_come_back_with_their_types(count):
    random = np.random.default_rng(count)
    masks = Mask(random.integers(0, 999, (count, 4, 5), np.int32)[..., ::-1], 255)
    labels = np.arange(count)
    keypoints = Keypoints(random.random((count, 2, 3)), np.zeros((count, 2), np.int16))
    fields = {
        "target": Boxes(random.random((count, 4)), labels, labels > 0, masks, 4, 5, "XYWH", keypoints),
        "more": Value({"text": "é", 3: (np.float64(0.5), [np.uint8(7), None, True, b"\xff"])}),
    }
    back = unpack_fields(pack_fields(fields))
    assert repr(back) == repr(fields)
    assert np.array_equal(back["target"].corners, fields["target"].corners)


@pytest.mark.parametrize("highest", [1, 2])
def test_large_masks_come_back_and_those_of_objects_take_a_bit_for_each_pixel(highest):
    planes = np.random.default_rng(0).integers(0, highest + 1, (3, 101, 103), np.uint8)[:, ::-1]
    packed = pack_fields({"mask": Mask(planes)})
    back = unpack_fields(packed)["mask"].values
    assert back.dtype == np.uint8 and np.array_equal(back, planes)
    assert (len(packed) < planes.size / 7) == (highest == 1)


@pytest.mark.parametrize(
    "field", [Value(print), Value(np.array([None])), Value(1 << 70), Mask(np.zeros((2, 2)), 0, Remap(2, 2))]
)
def test_what_is_not_plain_data_is_not_kept(field):
    assert pack_fields({"field": field}) is None


def test_an_unknown_type_of_field_is_a_miss():
    assert unpack_fields(pack_fields({"field": Value(1)}).replace(b"Value", b"Other")) is None
