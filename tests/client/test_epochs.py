import warnings

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchvision.datasets import ImageFolder

from loader_client import LoaderError, RemoteDataset
from loader_client.order import permutation
from tests.kit import folder_dataset, one_dataset, stream_digest, wait_until


def indices_of(batches):
    return torch.cat([batch[-1] for batch in batches]).tolist()


def order(epoch, seed=0):
    return permutation(100, seed, epoch).tolist()


def test_classes_targets_paths_and_order_are_image_folders(remote, photos):
    reference, loader = ImageFolder(photos), remote("val", with_index=True)
    assert loader.classes == loader.dataset.classes == reference.classes
    assert loader.class_to_idx == reference.class_to_idx
    assert list(zip(loader.paths, loader.targets, strict=True)) == reference.samples
    batches = list(loader)
    assert torch.cat([labels for _, labels, _ in batches]).tolist() == reference.targets
    assert indices_of(batches) == list(range(100))
    assert not hasattr(loader, "image_ids")


def test_the_bytes_depend_on_neither_workers_nor_batch_size_nor_cache(serve, photos):
    digests = set()
    for workers, cache in ((1, {"memory": 0, "window": 0}), (3, {})):
        server = serve(one_dataset(folder_dataset(photos), workers=workers, cache=cache))
        for batch_size in (7, 64):
            with RemoteDataset(server.address, batch_size=batch_size, shuffle=True) as loader:
                digests.add((stream_digest(loader), stream_digest(loader)))
    [(first_epoch, second_epoch)] = digests
    assert first_epoch != second_epoch


def test_augmentation_is_fresh_in_each_epoch_and_for_each_seed_and_repeat(remote):
    loader = remote(indices=[4, 4])
    images = [
        image for each in (loader, loader, remote(indices=[4, 4], seed=1)) for image in next(iter(each))[0]
    ]
    assert len({image.numpy().tobytes() for image in images}) == 6


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [30, 30, 30, 10]), (True, [30, 30, 30])])
def test_lengths(remote, drop_last, sizes):
    loader = remote(batch_size=30, drop_last=drop_last)
    assert [len(labels) for _, labels in loader] == sizes
    assert (len(loader), len(loader.dataset), len(loader.sampler)) == (len(sizes), 100, sum(sizes))
    assert (loader.stats()["batches"], loader.stats()["samples"]) == (len(sizes), sum(sizes))


def test_too_few_samples_for_drop_last_is_an_error(remote):
    with pytest.raises(LoaderError, match=r"100 samples do not fill one step .* drop_last=False"):
        next(iter(remote(batch_size=101, drop_last=True)))


def test_epochs_count_up_and_iter_alone_changes_nothing(remote):
    loader = remote(shuffle=True, with_index=True)
    iter(loader)
    assert indices_of(loader) == order(0)
    assert indices_of([next(iter(loader))]) == order(1)[:16]
    assert indices_of(loader) == order(2)
    passing = iter(loader)
    loader.sampler.set_epoch(9)
    assert indices_of(passing) == order(9)
    assert indices_of(loader) == order(10)


def test_a_peek_inside_the_loop_does_not_disturb_it(remote):
    loader, seen = remote(shuffle=True, with_index=True), []
    for batch in loader:
        seen.append(batch)
        next(iter(loader))
    assert indices_of(seen) == order(0)


def test_prefetch_runs_on_into_the_next_epoch(serve, photos):
    server = serve(one_dataset(folder_dataset(photos)))
    with RemoteDataset(server.address, batch_size=10, prefetch_batches=3) as loader:
        list(loader)
        wait_until(lambda: server.status()["delivered"] == 130)
        list(loader)
        wait_until(lambda: server.status()["delivered"] == 230)
        assert server.status()["made"] == 230


def test_indices_choose_a_subset(remote):
    chosen = list(range(90, 10, -3))
    assert indices_of(remote(indices=torch.tensor(chosen), with_index=True)) == chosen
    loader = remote(indices=chosen, shuffle=True, with_index=True)
    shuffled = indices_of(loader)
    assert shuffled != chosen
    assert sorted(shuffled) == sorted(chosen)
    assert len(loader.dataset) == len(chosen)


def test_a_sampler_may_change_between_epochs(remote):
    sampler = WeightedRandomSampler([1.0] + [0.0] * 99, 20)
    loader = remote(sampler=sampler, with_index=True)
    assert (len(loader), indices_of(loader)) == (2, [0] * 20)
    sampler.weights = sampler.weights.flip(0)
    assert indices_of(loader) == [99] * 20


def test_a_new_dataset_for_every_epoch_warns_once(remote):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            list(remote(shuffle=True))
    assert [str(warning.message)[:40] for warning in caught] == ["A new RemoteDataset has replayed epoch 0"]


@pytest.mark.parametrize(
    ("name", "seeds", "warned"), [("train", [0, 0, 0], 1), ("train", [0, 1, 2], 0), ("val", [0, 0, 0], 0)]
)
def test_new_unshuffled_loaders_warn_if_they_repeat_an_augmentation(remote, name, seeds, warned):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in seeds:
            list(remote(name, indices=range(4), seed=seed))
    assert [warning.filename for warning in caught if "test-time" in str(warning.message)] == [
        __file__
    ] * warned


def test_inside_a_dataloader_with_workers_it_raises(remote):
    with pytest.raises(LoaderError, match="would repeat the whole epoch"):
        list(DataLoader(remote(), batch_size=None, num_workers=1, multiprocessing_context="fork"))


def test_a_closed_dataset_connects_again_even_in_mid_pass(remote):
    loader, seen = remote(with_index=True), []
    for batch in loader:
        seen.append(batch)
        loader.close()
    assert indices_of(seen) == list(range(100))


@pytest.mark.parametrize(
    "wrong", [{"batch_size": 0}, {"batch_size": 2.5}, {"prefetch_batches": 0}, {"rank": 1}, {"seed": "a"}]
)
def test_wrong_arguments_are_refused_at_once(remote, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        remote(**wrong)
