"""Parameters, buckets, repeats and single samples, against real servers."""

import json
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

import loader_server
from loader_client import LoaderError, RemoteDataset, SampleError
from tests.kit import InProcess, folder_dataset, make_folder, one_dataset, picture, stream_digest

SIZE = {"param": "size"}
CROP = [{"RandomResizedCrop": {"size": SIZE}}, {"RandomHorizontalFlip": {"p": {"param": "flip"}}}]
PARAMS = {"size": 32, "flip": {"default": 0.5, "min": 0, "max": 2}}
COVER = [{"ResizeToCover": SIZE}, {"RandomCrop": SIZE}]
BUCKETS = [(32, 32), (24, 40), (40, 24)]


@pytest.fixture(scope="module")
def server(private_folders, photos):
    datasets = {
        "train": folder_dataset(photos, CROP, params=PARAMS),
        "fixed": folder_dataset(photos, [{"RandomResizedCrop": 48}, {"RandomHorizontalFlip": 1}]),
        "cover": folder_dataset(photos, COVER, params={"size": 32}),
    }
    with loader_server.start({"workers": 2, "datasets": datasets}) as running:
        yield running


def shapes(batches):
    return {tuple(batch[0].shape[2:]) for batch in batches}


def test_trainers_with_different_params_get_what_each_would_get_alone(remote):
    settings = [
        {},
        {"size": 48, "flip": 1},
        {"size": (24, 40)},
        {"size": np.int64(48), "flip": torch.tensor(1)},
    ]

    def loader(params):
        (made := remote(shuffle=True)).set_params(**params)
        return made

    alone = []
    for params in settings:
        with loader(params) as single:
            alone.append(stream_digest(single))
    loaders = [loader(params) for params in settings]
    together = list(zip(*zip(*loaders, strict=True), strict=True))
    assert [stream_digest(batches) for batches in together] == alone and len(set(alone)) == 3
    assert [shapes(batches) for batches in together] == [{(32, 32)}, {(48, 48)}, {(24, 40)}, {(48, 48)}]
    assert alone[1] == stream_digest(remote("fixed", shuffle=True))
    assert loaders[0].stats()["shared"] == loaders[2].stats()["shared"] == 0


def test_a_pass_keeps_its_params_and_a_state_holds_both_its_and_the_next(remote):
    loader = remote(shuffle=True)
    loader.set_params(size=40)
    batches = iter(loader)
    next(batches)
    loader.set_params(size=24, flip=0)
    state = json.loads(json.dumps(loader.state_dict()))
    rest, at_end, following = list(batches), loader.state_dict(), list(loader)
    assert (shapes(rest), shapes(following), loader.params) == (
        {(40, 40)},
        {(24, 24)},
        {"size": 24, "flip": 0},
    )
    resumed = remote(shuffle=True, batch_size=7)
    resumed.load_state_dict(state)
    resumed.set_epoch(0)
    assert resumed.state_dict() == state
    assert [stream_digest(resumed), stream_digest(resumed)] == [stream_digest(rest), stream_digest(following)]
    resumed.load_state_dict(at_end)
    assert stream_digest(resumed) == stream_digest(following)
    resumed.load_state_dict(state)
    resumed.set_params(size=16)
    assert shapes(resumed) == {(16, 16)}


def test_a_state_says_when_it_replaces_params(remote, caplog):
    state, loader = remote().state_dict(), remote()
    loader.set_params(size=40)
    loader.load_state_dict(state)
    assert "replace {'size': 40}" in caplog.text and shapes(islice(loader, 1)) == {(32, 32)}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"sise": 3}, "no parameter 'sise'. Did you mean 'size'?"),
        ({"size": 22400}, "from -4096 to 4096"),
        ({"size": [8] * 17}, "a list of up to 16"),
        ({"flip": -1}, "from 0 to 2"),
        ({"flip": 2}, "RandomHorizontalFlip.p: should be less than or equal to 1"),
        ({"size": 0}, "RandomResizedCrop.size"),
        ({"size": 40.5}, "RandomResizedCrop.size"),
        *(
            ({"size": value}, "a finite number")
            for value in ("40", True, None, [], [[1]], float("nan"), 2**70)
        ),
    ],
)
def test_wrong_params_are_refused_at_once_and_change_nothing(remote, params, message):
    loader = remote()
    with pytest.raises((LoaderError, ValueError), match=message):
        loader.set_params(**params)
    assert loader.params == {"size": 32, "flip": 0.5} and shapes(islice(loader, 1)) == {(32, 32)}


@pytest.mark.parametrize(
    ("transforms", "params", "message"),
    [
        (CROP, {"size": 32}, "parameter 'flip', which its `params` does not declare"),
        (COVER, {}, "Add `params: {size: DEFAULT}`"),
        (COVER, {"size": 32, "spare": 1}, "no transform uses 'spare'"),
        (COVER, {"size": "big"}, "should be a number, or a list"),
        (COVER, {"size": True}, "should be a number, or a list"),
        (COVER, {"size": 5000}, "5000 is not from -4096 to 4096"),
    ],
)
def test_a_wrong_declaration_is_refused(photos, transforms, params, message):
    with pytest.raises(loader_server.ServerError, match=message):
        InProcess(folder_dataset(photos, transforms, params=params))


def test_params_reach_a_users_transform_and_other_kwargs_stay_as_they_are(
    serve, tmp_path, photos, monkeypatch
):
    (tmp_path / "mine.py").write_text("def make(option): return lambda image: repr(option)")
    monkeypatch.chdir(tmp_path)
    transforms = [{"factory": "mine:make", "kwargs": {"option": {"param": "x"}}}]
    datasets = {
        "with": folder_dataset(photos, transforms, params={"x": 1}),
        "without": folder_dataset(photos, transforms),
    }
    address = serve({"workers": 1, "datasets": datasets}).address
    with (
        RemoteDataset(address, "with", batch_size=1) as one,
        RemoteDataset(address, "without", batch_size=1) as other,
    ):
        seen = [one.dataset[0][0]]
        one.set_params(x=1.0)
        assert [*seen, one.dataset[0][0], other.dataset[0][0]] == ["1", "1.0", "{'param': 'x'}"]


def test_new_params_decode_nothing_again_and_change_no_byte_with_the_cache(serve, photos):
    dataset = folder_dataset(photos, [{"Resize": 50}, *COVER], params={"size": 32})
    cached, uncached = serve(one_dataset(dataset)), serve(one_dataset(dataset, cache={"memory": 0}))
    digests, misses = [], []
    for server in (cached, uncached):
        with RemoteDataset(server.address, batch_size=16, shuffle=True) as loader:
            for size in (32, 20, [40, 24]):
                loader.set_params(size=size)
                digests.append(stream_digest(loader))
                misses.append(server.status()["cache"]["misses"])
    assert digests[:3] == digests[3:] and misses[2] < 150 and misses[5] >= 300


def by_index(*loaders):
    return {
        index: image.numpy().tobytes()
        for loader in loaders
        for images, _, indices in loader
        for image, index in zip(images, indices.tolist(), strict=True)
    }


def test_buckets_give_the_same_bytes_for_any_batch_size_world_size_and_resume(remote):
    def loader(**options):
        return remote("cover", shuffle=True, buckets=BUCKETS, with_index=True, **options)

    first = loader(batch_size=6)
    batches = list(islice(first, 4))
    state, length = json.loads(json.dumps(first.state_dict())), len(first)
    first.set_epoch(0)
    whole = list(first)
    assert len(whole) == length and shapes(whole) == set(BUCKETS)
    for images, _, indices in whole:
        for height, width in (first.sizes[index] for index in indices):
            assert images.shape[2:] == min(
                BUCKETS, key=lambda size: abs(np.log(size[0] / size[1] * width / height))
            )
    ranks = [loader(batch_size=5, rank=rank, world_size=3) for rank in range(3)]
    for rank in ranks:
        rank.load_state_dict(state)
    rest = [list(rank) for rank in ranks]
    assert len({len(steps) for steps in rest}) == 1 and ranks[0].state_dict() == ranks[2].state_dict()
    assert sum(len(batch[2]) for steps in (batches, *rest) for batch in steps) == 100
    assert by_index(batches, *rest) == by_index(whole)
    with pytest.raises(ValueError, match="buckets set size"):
        first.set_params(size=8)
    with pytest.raises(LoaderError, match="saved with buckets"):
        remote("cover", shuffle=True).load_state_dict(state)


def test_a_bad_sample_is_replaced_from_its_bucket_but_never_in_dataset_i(serve, tmp_path):
    make_folder(tmp_path / "wide", 10, 1, size=(40, 70))
    make_folder(tmp_path / "square", 3, 1, size=(50, 50))
    (tmp_path / "square/class0/00000.jpg").write_bytes(b"")
    dataset = folder_dataset(tmp_path, COVER, params={"size": 32}, on_error="replace", max_bad=0.5)
    with RemoteDataset(serve(one_dataset(dataset)).address, batch_size=4, buckets=BUCKETS) as loader:
        assert loader.sizes[:2] == [(0, 0), (50, 50)]
        for _ in range(3):
            assert [labels.tolist() for images, labels in loader if images.shape[2] == 32] == [[0, 0, 0]]
        assert loader.dataset[5][0].shape == (3, 24, 40)
        with pytest.raises(SampleError, match=r"00000\.jpg is empty"):
            loader.dataset[0]


@pytest.mark.parametrize("world", [1, 3])
def test_one_decode_serves_all_copies_and_changes_no_byte(serve, photos, remote, world):
    server = serve(one_dataset(folder_dataset(photos, CROP, params=PARAMS), cache={"memory": 0}))
    options = {"shuffle": True, "repeats": 3, "with_index": True, "world_size": world, "prefetch_batches": 1}
    ranks = [RemoteDataset(server.address, batch_size=4, rank=rank, **options) for rank in range(world)]
    steps = list(islice(zip(*ranks, strict=True), 60 // 4 // world))
    status = server.status()
    assert status["cache"]["misses"] * 3 == status["made"]
    assert world > 1 or ranks[0].stats()["shared"] == 0
    order = [
        index for step in steps for row in zip(*(b[2].tolist() for b in step), strict=True) for index in row
    ]
    images = [image for step in steps for row in zip(*(b[0] for b in step), strict=True) for image in row]
    assert (
        order[::3] == order[1::3] == order[2::3] and len({image.numpy().tobytes() for image in images}) == 60
    )
    assert torch.equal(torch.stack(images), next(iter(remote(batch_size=60, sampler=order)))[0])
    for rank in ranks:
        rank.close()


def test_dataset_i_is_the_sample_of_an_unshuffled_pass_and_moves_nothing(remote):
    loader = remote(indices=range(50, 60), batch_size=10)
    loader.set_epoch(3)
    loader.set_params(size=20)
    state, samples = loader.state_dict(), list(loader.dataset)
    assert loader.state_dict() == state and torch.equal(loader.dataset[np.int64(-1)][0], samples[9][0])
    [(images, labels)] = loader
    assert torch.equal(images, torch.stack([image for image, _ in samples]))
    assert labels.tolist() == [label for _, label in samples] == loader.targets[50:60]
    with pytest.raises(IndexError, match="no sample 10 among 10"):
        loader.dataset[10]


def test_sizes_are_saved_and_follow_a_rewritten_file(serve, tmp_path, photos):
    root = shutil.copytree(photos, tmp_path / "photos")
    config = one_dataset(folder_dataset(root), cache={"dir": tmp_path / "cache"})

    def sizes(server):
        with RemoteDataset(server.address, batch_size=1) as loader:
            assert loader.sizes == [Image.open(path).size[::-1] for path in loader.paths]
            return loader.paths

    paths = sizes(first := serve(config))
    [saved] = (tmp_path / "cache").glob("indexes-of-sizes-*/*/*")
    before = saved.stat().st_mtime_ns
    sizes(serve(config))
    assert saved.stat().st_mtime_ns == before
    picture(11, 22).save(paths[7])
    sizes(first)
    saved.write_bytes(saved.read_bytes()[::-1][:999])
    sizes(serve(config))
