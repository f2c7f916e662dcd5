import importlib.util
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import loader_server
from loader_client import LoaderError, RemoteDataset
from loader_protocol.generators import set_global_seeds
from loader_server.errors import ServerError
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.results import Failure
from tests.kit import InProcess, picture
from tests.sources import datasets_for_tests as datasets


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copy(datasets.__file__, folder / "my_data.py")
    (folder / "bytes.bin").write_bytes(bytes(range(200)))
    lines = [
        f'  {name}: {{source: {{type: python, factory: "my_data:{name}"}}}}\n'
        for name in ("leaves", "masks", "stereo", "ragged", "augmented", "failing")
    ]
    lines += [
        '  careless: {source: {type: python, factory: "my_data:Careless", kwargs: {path: bytes.bin}}}\n'
    ]
    (folder / "data.yaml").write_text("workers: 2\ndatasets:\n" + "".join(lines))
    return folder


@pytest.fixture(scope="module")
def batches(project):
    with loader_server.start(project / "data.yaml") as server:

        def read(name, batch_size=8, **options):
            with RemoteDataset(server.address, name, batch_size=batch_size, **options) as data:
                return list(data)

        yield read


def assert_same(ours, theirs, where=""):
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda text: f"{where}: {text}")
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}/{key}")
    elif isinstance(theirs, list | tuple):
        texts = any(isinstance(item, str | bytes) for item in theirs)  # These may be a list or a tuple.
        assert texts or type(ours).__name__ == type(theirs).__name__, where
        for number, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}/{number}")
    else:
        assert ours == theirs, where


def test_batches_are_default_collates(batches):
    (ours,), theirs = batches("leaves"), default_collate([datasets.leaves()[index] for index in range(8)])
    assert_same(ours, theirs)


def test_pillow_pairs_keep_their_values(batches):
    ((images, masks),) = batches("masks")
    assert (images.shape, masks.shape, masks.dtype) == ((8, 3, 4, 5), (8, 1, 4, 5), torch.uint8)
    assert images[5, :, 0, 0].tolist() == [5, 1, 2]
    assert masks[:, 0, 0, 0].tolist() == list(range(8))


def test_a_stereo_dict(batches):
    (batch,) = batches("stereo")
    assert (batch["left"][3, :, 0, 0].tolist(), batch["right"][3, :, 0, 0].tolist()) == ([3, 0, 0], [3, 1, 0])
    assert_same(batch["disparity"], (torch.arange(8) + 0.25).view(8, 1, 1, 1).expand(8, 1, 4, 6))
    assert batch["depth"][0, 0, 0, 0].item() == 40_000
    assert_same(batch["pad"], [torch.arange(8), torch.full((8,), 2)])
    assert (list(batch["name"]), list(batch["note"])) == ([f"{n}.png" for n in range(8)], [None] * 8)


def test_ragged_samples_need_a_collate_fn(batches):
    assert_same(batches("ragged", collate_fn=list)[0], [datasets.ragged()[index] for index in range(8)])
    with pytest.raises(LoaderError, match="collate_fn"):
        batches("ragged")


def test_the_same_bytes_in_any_process_and_other_bytes_in_the_next_epoch(batches, project, monkeypatch):
    monkeypatch.chdir(project)
    here = InProcess({"source": {"type": "python", "factory": "my_data:augmented"}})
    served = [torch.cat(column) for column in zip(*batches("augmented", 7), strict=True)]
    assert_same(served, default_collate(here.samples()))
    later = default_collate(here.samples(epoch=1))
    assert [torch.equal(a, b) for a, b in zip(served, later, strict=True)] == [False, False, False, True]
    assert len(served[2].unique()) == 24


def test_an_exception_comes_with_index_and_traceback(batches):
    with pytest.raises(LoaderError, match=r"(?s)ZeroDivisionError.*index 3.*my_data\.py.*1 / \(index - 3\)"):
        batches("failing")


def test_an_open_file_and_a_reused_buffer(batches):
    columns = [torch.cat(column)[:, 0].tolist() for column in zip(*batches("careless", 50), strict=True)]
    assert columns == [list(range(200))] * 2


def test_an_edited_module_turns_new_trainers_away(batches, project):
    original = (project / "my_data.py").read_text()
    try:
        (project / "my_data.py").write_text(original + "EDITED = True\n")
        with pytest.raises(LoaderError, match=r"my_data\.py has changed"):
            batches("masks")
    finally:
        (project / "my_data.py").write_text(original)


def assert_seeded(source, columns):
    """Each column is a pure function of the key, and varies with the sample and the epoch."""
    first, second = InProcess({"source": source}), InProcess({"source": source})
    second.samples(epoch=5)
    samples = first.samples()
    assert samples == second.samples()
    values = [value for sample in samples + first.samples(epoch=1) for value in sample]
    assert len(set(values)) == 2 * len(samples) * columns


def test_generators_are_found_wherever_they_are_kept(module):
    source = module("""
        SHARED = np.random.default_rng()
        def draw(): return SHARED.random()
        class build:
            of_class = random.Random()
            def __init__(self):
                hidden = np.random.RandomState()
                self.steps = [{"f": lambda: hidden.rand()}]
                self.torch, self.philox = torch.Generator(), np.random.Generator(np.random.Philox())
                self.rows = [(str(n), n) for n in range(5000)]
            def __len__(self): return 5
            def __getitem__(self, index):
                own = draw(), self.of_class.random(), self.steps[0]["f"](), self.philox.random()
                tensors = torch.rand(1, generator=self.torch), torch.rand(1)
                return *own, *map(float, tensors), random.random(), np.random.rand()
    """)
    assert_seeded(source, 8)


def test_the_hook_for_a_generator_of_another_kind(module):
    source = module("""
        class Own:
            def reseed(self, seed): self.state = seed
            def __len__(self): return 5
            def __getitem__(self, index): return [self.state]
        def build(): return torch.utils.data.Subset(Own(), [1, 2, 3])
    """)
    assert_seeded(source, 1)


@pytest.mark.skipif(not importlib.util.find_spec("albumentations"), reason="Albumentations is not installed")
@pytest.mark.parametrize("seed", [None, 7])
def test_albumentations_needs_no_hook(module, seed):
    text = """
        import albumentations as A
        class build:
            def __init__(self, seed):
                self.steps = A.Compose([A.RandomCrop(8, 8), A.OneOf([A.GaussNoise(), A.Rotate()], p=1)], seed=seed)
            def __len__(self): return 6
            def __getitem__(self, index):
                image = np.arange(2700).astype("u1").reshape(30, 30, 3)
                return [self.steps(image=image)["image"].tobytes()]
    """
    assert_seeded(module(text, seed=seed), 1)


def test_set_epoch_is_called_and_seeded(module):
    source = module("""
        class build:
            def set_epoch(self, epoch): self.epoch, self.order = epoch, np.random.permutation(9)
            def __len__(self): return 9
            def __getitem__(self, index): return self.epoch, self.order[index]
    """)
    pipeline = InProcess({"source": source})
    three, four = pipeline.samples(epoch=3), pipeline.samples(epoch=4)
    assert ({epoch for epoch, _ in three}, {epoch for epoch, _ in four}) == ({3}, {4})
    assert pipeline.samples(epoch=3, seed=1) == three != [(3, index) for _, index in four]


def test_classes_and_targets_through_wrappers(module, photos):
    text = """
        from torch.utils.data import Subset
        from torchvision.datasets import ImageFolder
        def build(root): return Subset(ImageFolder(root) + ImageFolder(root), [99, 100, 140])
    """
    source = InProcess({"source": module(text, root=str(photos))}).source
    assert source.classes == ["class0", "class1", "class2"]
    assert [source.lists()["targets"](index) for index in range(3)] == [2, 0, 1]


def test_the_fingerprint_follows_arguments_but_not_places(module):
    source = module("def build(**_): return [1, 2]")

    def fingerprint(**kwargs):
        return InProcess({"source": {**source, "kwargs": kwargs}}).source.fingerprint

    assert fingerprint(root="/a/x", split="train") == fingerprint(split="train", root=Path("/b/y"))
    assert fingerprint(root="/a/x", split="train") != fingerprint(root="/a/x", split="val")


def test_helper_modules_are_watched(module, tmp_path):
    (tmp_path / "lazy_helper.py").write_text("ROWS = [1]")
    source = module("def build():\n import lazy_helper\n return lazy_helper.ROWS")
    assert str(tmp_path / "lazy_helper.py") in InProcess({"source": source}).registry.inputs("train").files


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class build(torch.utils.data.IterableDataset): __iter__ = None", "IterableDataset.*by index"),
        ("def build(): return torch.utils.data.DataLoader([1])", "DataLoader's dataset"),
        ("def build(): return [1], [2]", "returned a tuple"),
        ("def build(): return []", "0 samples"),
        ("def build(root): pass", "missing 1 required.*'root'"),
        ("def build(): raise KeyError('oops')", r"(?s)building .* failed.*line 2, in build.*oops"),
        ("import absent_library", r"(?s)importing .* failed.*absent_library"),
        ("def build(:", "(?s)line 2.*SyntaxError"),
        ("import sys; sys.exit(2)", "(?s)failed.*SystemExit"),
        ("def biuld(): pass", "Did you mean 'biuld'"),
        ("build = [1]", "Name a function or class"),
    ],
)
def test_a_factory_that_fails(module, text, message):
    with pytest.raises(ServerError, match=message) as caught:
        InProcess({"source": module(text)})
    assert "loader_server/" not in str(caught.value)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("__main__:Mine", "notebook.*%%writefile"),
        (lambda: None, "%%writefile"),
        ("absent:build", "no module 'absent'.*%%writefile"),
        ("my_data.build", 'should be "module:function"'),
        ("json:build", r"json\.py has the name of a module.*Rename it"),
    ],
)
def test_a_factory_that_cannot_be_found(opened, files, monkeypatch, tmp_path, factory, message):
    monkeypatch.syspath_prepend(tmp_path)
    files("json.py")
    with pytest.raises(ServerError, match=message):
        opened(data={"type": "python", "factory": factory})


def test_optimize_decides_sharing_and_agreement_but_not_resume(module):
    source = module("def build(): return [1, 2]")
    InProcess({"source": source})  # Only the first build in a process imports the module, and records it.
    summaries = [
        InProcess({"source": source | {"optimize": o}}).dataset.summary for o in ("auto", "exact", "none")
    ]
    assert len({each.identity for each in summaries}) == len({each.info.recipe for each in summaries}) == 3
    assert len({(each.info.fingerprint, each.info.former_fingerprint) for each in summaries}) == 1
    assert InProcess({"source": source}).dataset.summary == summaries[0]


def test_the_quick_seeding_is_that_of_the_libraries():
    random.gauss(0, 1), np.random.randn()  # Each keeps a second number back.
    set_global_seeds(2**63 + 5, 6, 7)
    ours = random.gauss(0, 1), np.random.randn(), torch.randn(1).item()
    random.seed(2**63 + 5), np.random.seed(6), torch.manual_seed(7)
    assert ours == (random.gauss(0, 1), np.random.randn(), torch.randn(1).item())


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="the system does not count reads")
@pytest.mark.parametrize("load", ["np.array(Image.open(self.photo))", "cv2.imread(self.photo)"])
def test_an_image_from_the_cache_hides_no_file_that_c_code_reads(module, tmp_path, monkeypatch, load):
    monkeypatch.setattr("loader_server.intercept.cached.is_being_written", lambda path: False)
    picture(400, 400).save(tmp_path / "photo.jpg", quality=95)
    (tmp_path / "table.bin").write_bytes(bytes(9000))
    source = module(f"""
        import ctypes, os, cv2
        from PIL import Image
        class build:
            photo = "photo.jpg"
            def __len__(self): return 2
            def __getitem__(self, index):
                if index:
                    with open(ctypes.CDLL(None).open(b"table.bin", os.O_RDONLY), "rb") as unseen:
                        unseen.read()
                return {load}
    """)
    dataset = InProcess({"source": source}, memory=32 << 20).dataset

    def is_vouched_for(index):
        computation = dataset.compute(Keys(0, 0, np.array([index]), np.array([index])))
        assert not isinstance(*computation.samples, Failure)
        return computation.reads.are_current()

    is_vouched_for(0), is_vouched_for(0)
    assert dataset.decoder.counts.hits and [is_vouched_for(0), is_vouched_for(1)] == [True, False]
