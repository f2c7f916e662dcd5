"""torchvision's other transforms, and the user's own."""

import textwrap

import numpy as np
import pytest
import torch

from loader_client import RemoteDataset
from loader_protocol.hashing import digest
from loader_server.errors import ServerError
from loader_server.runtime.user_code import seed_globals
from loader_server.transforms.containers import describe
from loader_server.transforms.table import TRANSFORMS
from loader_server.transforms.torchvision import torchvision_transforms
from tests.kit import NORMALIZE, InProcess, as_tensor, folder_dataset, one_dataset, picture
from tests.transforms.reference import delivered, draws_for, transforms_of, twins

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")

IMAGE = picture(40, 56)
FLIP = {"RandomHorizontalFlip": {"p": 1}}
MODULE = """
    import random
    import numpy as np
    import torch

    def negative(kind):
        def apply(image):
            assert type(image).__name__ == kind
            if kind == "Image":
                return image.point(lambda value: 255 - value)
            image[...] = 255 - image
            return image
        return apply

    def noise():
        own = np.random.default_rng()
        return lambda image: torch.tensor([random.random(), np.random.rand(), torch.rand(()), own.random()])

    def floats():
        return lambda image: image.astype(np.float32) / 255

    def forgetful():
        return lambda image: None

    def upside_down(image):
        return image.rotate(180)
"""


def write_module(folder):
    (folder / "own_transforms.py").write_text(textwrap.dedent(MODULE))
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_module(tmp_path_factory.mktemp("own"))


def own(name, **options):
    return {"factory": f"own_transforms:{name}", **options}


def seeded_like_the_first_transform():
    seed_globals(int(draws_for(1)[0] * 2**53))


AS_THEY_ARE = {
    "AugMix": {},
    "ElasticTransform": {"sigma": 2.0, "interpolation": "bicubic", "fill": [1, 2, 3]},
    "Identity": {},
    "JPEG": {"quality": [5, 50]},
    "RGB": {},
    "RandomChannelPermutation": {},
    "RandomInvert": {"p": 1},
    "RandomResize": {"min_size": 10, "max_size": 30},
}


@pytest.mark.parametrize("name", AS_THEY_ARE)
def test_torchvision_names_run_as_they_are(name):
    assert name in torchvision_transforms() and name not in TRANSFORMS
    entries = [{name: AS_THEY_ARE[name]}, FLIP]
    ours = delivered(entries, IMAGE)
    seeded_like_the_first_transform()
    assert torch.equal(ours, as_tensor(twins(entries)(IMAGE)))


@pytest.mark.parametrize(
    "entries",
    [
        ["ToTensor", "GaussianNoise", FLIP, NORMALIZE],
        ["ToTensor", NORMALIZE, {"ElasticTransform": {"sigma": 2.0}}, {"CenterCrop": {"size": 20}}],
        [{"FiveCrop": {"size": 16}}, "ToImage", {"ToDtype": {"dtype": "float32", "scale": True}}, NORMALIZE],
    ],
)
def test_floats_go_to_and_come_from_torchvision(entries):
    ours = delivered(entries, IMAGE)
    seeded_like_the_first_transform()
    torch.testing.assert_close(ours, twins(entries)(IMAGE), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "rest",
    [
        [{"RandomEqualize": {"p": 1}}, FLIP, "ToTensor"],
        ["ToTensor", NORMALIZE, {"Pad": {"padding": 2}}],
        [FLIP, {"RandomInvert": {"p": 1}}, "PILToTensor"],
    ],
)
def test_built_in_transforms_apply_to_each_of_five_crops(rest):
    entries = [{"FiveCrop": {"size": 24}}, *rest]
    crops = [twins(rest)(crop) for crop in twins(entries[:1])(IMAGE)]
    torch.testing.assert_close(delivered(entries, IMAGE), crops, rtol=0, atol=1e-5)


def test_transforms_that_take_only_tensors_get_them():
    noise = delivered([{"GaussianNoise": {"sigma": 0.02}}], IMAGE).float() - as_tensor(IMAGE)
    assert noise.std() == pytest.approx(0.02 * 255, rel=0.1)
    whiten = {"transformation_matrix": (2 * np.eye(12)).tolist(), "mean_vector": [0] * 12}
    doubled = delivered([{"CenterCrop": 2}, "ToTensor", {"LinearTransformation": whiten}], IMAGE)
    torch.testing.assert_close(doubled, 2 * delivered([{"CenterCrop": 2}, "ToTensor"], IMAGE))


@pytest.mark.parametrize(
    ("form", "kind"), [(None, "Image"), ("pil", "Image"), ("tensor", "Tensor"), ("numpy", "ndarray")]
)
def test_own_transforms_get_a_copy_in_the_form_they_ask_for(form, kind, base):
    transform = own("negative", kwargs={"kind": kind}, input=form)
    changed, same = delivered([{"Views": {"each": [[transform, FLIP], ["ToImage"]]}}], IMAGE, base=base)
    assert torch.equal(changed, 255 - as_tensor(IMAGE).flip(2)) and torch.equal(same, as_tensor(IMAGE))


def test_lambda_names_a_function(base):
    turned = delivered([{"Lambda": "own_transforms:upside_down"}], IMAGE, base=base)
    assert torch.equal(turned, as_tensor(IMAGE).flip(1, 2))


def test_every_generator_is_seeded_for_each_sample(base):
    first, again, other = (delivered([own("noise")], IMAGE, seed, base) for seed in (1, 1, 2))
    assert torch.equal(first, again) and (first != other).all()


def test_transforms_follow_floats_from_an_own_transform(base):
    rest = [FLIP, {"Resize": {"size": 20}}, NORMALIZE]
    ours = delivered([own("floats", input="numpy"), *rest], IMAGE, base=base)
    torch.testing.assert_close(ours, twins(["ToTensor", *rest])(IMAGE), rtol=0, atol=1e-4)
    erased = delivered([own("floats", input="numpy"), *rest, {"RandomErasing": 1}], IMAGE, base=base)
    assert (erased != ours).any() and not erased[erased != ours].any()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([own("forgetful")], "became None"),
        ([own("noise"), FLIP], "is a Tensor at RandomHorizontalFlip"),
        ([own("noise"), NORMALIZE], "is a Tensor at Normalize"),
        (["ToTensor", own("noise", input="pil")], "input: tensor"),
        ([own("upside_down")], "building own_transforms:upside_down failed"),
    ],
)
def test_misuse_is_explained(entries, message, base):
    with pytest.raises(ServerError, match=message):
        delivered(entries, IMAGE, base=base)


def test_the_recipe_holds_no_path_and_the_transform_counts_as_user_code(base, tmp_path):
    entry = {"RandomApply": [own("floats")]}
    here, there = transforms_of(entry, base=base), transforms_of(entry, base=write_module(tmp_path))
    assert digest(describe(here)) == digest(describe(there))
    assert there[0].runs_user_code


@pytest.mark.parametrize(
    ("entry", "kept"),
    [
        ({"RandomInvert": {"p": 1, "deterministic": True}}, True),
        (own("floats", input="numpy", deterministic=True), False),
    ],
)
def test_deterministic_transforms_give_the_same_with_a_cache(entry, kept, photos, base, monkeypatch):
    monkeypatch.chdir(base)
    assert transforms_of(entry, base=base)[0].draws == 0 and transforms_of("RandomInvert")[0].draws == 1
    dataset = folder_dataset(photos, [entry, {"RandomCrop": 16}, NORMALIZE])
    cached, expected = InProcess(dataset, memory=8 << 20), InProcess(dataset).samples(range(5))
    for _ in range(2):
        torch.testing.assert_close(cached.samples(range(5)), expected, rtol=0, atol=0)
    assert cached.registry.counts.misses == (5 if kept else 10)


def test_albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    pytest.importorskip("albumentations")
    transform = {"factory": "albumentations:RandomCrop", "kwargs": {"height": 9, "width": 7}}
    first, again, other = (delivered([transform], IMAGE, seed) for seed in (1, 1, 2))
    assert first.shape == (3, 9, 7) and torch.equal(first, again) and not torch.equal(first, other)


def test_timm_through_a_server(photos, serve):
    timm = pytest.importorskip("timm.data")
    factory = "timm.data:create_transform"
    plain = delivered([{"factory": factory, "kwargs": {"input_size": 32}, "deterministic": True}], IMAGE)
    assert torch.equal(plain, timm.create_transform(32)(IMAGE))

    kwargs = {"input_size": 32, "is_training": True, "auto_augment": "rand-m9-mstd0.5", "re_prob": 0.5}
    dataset = folder_dataset(photos, [{"factory": factory, "kwargs": kwargs}])
    address = serve(one_dataset(dataset)).address
    with RemoteDataset(address, batch_size=50) as batches:
        first, second = (torch.cat([images for images, _ in batches]) for _ in range(2))
    assert first.shape == (100, 3, 32, 32) and not torch.equal(first, second)
    assert torch.equal(first, torch.stack([image for image, _ in InProcess(dataset).samples()]))
