import gc
import pickle

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from loader_client import LoaderError
from loader_client.deliver.buffers import Buffers
from loader_client.deliver.placement import Placement
from loader_client.deliver.postprocessing import convert_on_device, factors
from loader_protocol.samples import Finish
from tests.kit import MEAN, STD

NORMALIZED = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])


def first(loader):
    return next(iter(loader))


def test_images_arrive_as_contiguous_nchw_uint8_with_int64_labels(remote):
    images, labels = first(remote())
    assert (images.shape, images.dtype, images.is_contiguous()) == ((16, 3, 32, 32), torch.uint8, True)
    assert (labels.shape, labels.dtype) == ((16,), torch.int64)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_client_normalizes_as_torchvision_does(remote, channels_last):
    plain, floats = (first(remote(name, channels_last=channels_last))[0] for name in ("train", "float"))
    assert torch.equal(plain, first(remote())[0])
    torch.testing.assert_close(floats, NORMALIZED(plain))
    layout = torch.channels_last if channels_last else torch.contiguous_format
    assert plain.is_contiguous(memory_format=layout)
    assert floats.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_host_and_the_device_convert_alike(dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 3, 9, 7), np.uint8)
    finish = Finish(dtype, (0.017, 0.0175, 0.0174), (-2.1, -2.0, -1.8))
    on_host = Placement(torch.device("cpu"), False, False).stack(
        [pixels[:2], pixels[2:]], "uint8", finish, None
    )()
    assert on_host.dtype == getattr(torch, dtype)
    on_device = convert_on_device(torch.from_numpy(pixels), finish, torch.from_numpy(factors(finish)))
    assert torch.equal(on_host, on_device)


def test_any_device_that_torch_knows_is_served(remote):
    images, labels = first(remote("float", device="meta", channels_last=True))
    assert (images.device.type, labels.device.type, images.dtype) == ("meta", "meta", torch.float32)
    assert images.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", ["train", "float"])
def test_a_delivered_tensor_is_the_callers_and_is_never_written_again(remote, name):
    loader = remote(name, batch_size=400, indices=list(range(100)) * 8)
    kept = [(images[3:5, 1].numpy(), images[3:5, 1].clone()) for _ in range(3) for images, _ in loader]
    for _ in range(5):
        for images, _ in loader:
            images.zero_()
    assert all(np.array_equal(view, copy) for view, copy in kept)
    loader.set_epoch(0)
    assert torch.equal(first(loader)[0][3:5, 1], kept[0][1])


def test_a_buffer_is_used_again_only_when_its_last_view_is_gone():
    buffers = Buffers()
    tensor = torch.from_numpy(buffers.empty((1 << 21,), np.uint8))
    address, view = tensor.data_ptr(), tensor[5:9].numpy()
    del tensor
    gc.collect()
    other = buffers.empty((1 << 21,), np.uint8)
    assert other.ctypes.data != address
    del view
    assert buffers.empty((1 << 21,), np.uint8).ctypes.data == address


def test_a_frame_adopted_as_a_tensor_outlives_its_dataset(remote):
    loader = remote("ragged", batch_size=1, indices=[8])
    frame = np.frombuffer(memoryview(bytearray(1 << 17)), np.uint8).reshape(2, -1)
    placement = Placement(torch.device("cpu"), False, False)
    assert placement.stack([frame], "uint8", None, None)().data_ptr() == frame.ctypes.data
    assert placement.stack([frame[:1]], "uint8", None, None)().data_ptr() != frame.ctypes.data
    images = first(loader)[0]
    expected = images.clone()
    loader.close()
    assert torch.equal(pickle.loads(pickle.dumps(images)), expected)


def test_samples_of_unequal_size_get_one_clear_message(remote):
    message = (
        r"ragged: .* sample\[0\] is uint8 of shape \[3, 60, 70\] at index 0, and .* at index 1\. .*collate_fn"
    )
    with pytest.raises(LoaderError, match=message):
        first(remote("ragged"))


def test_collate_fn_takes_ragged_samples(remote):
    samples, indices = first(remote("ragged", collate_fn=lambda samples: (samples,), with_index=True))
    assert [type(sample) for sample in samples] == [tuple] * 16
    assert (samples[0][0].shape, samples[0][1], indices.tolist()) == ((3, 60, 70), 0, list(range(16)))


def test_the_trainers_threads_and_random_state_are_left_alone(remote):
    before = torch.get_num_threads(), torch.get_rng_state()
    list(remote("float", shuffle=True))
    assert torch.get_num_threads() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_cuda_is_an_error_and_pinning_a_warning(remote):
    with pytest.raises(LoaderError, match="needs a GPU"):
        first(remote(device="cuda"))
    with pytest.warns(UserWarning, match="pin_memory=True has no effect"):
        assert not first(remote(pin_memory=True))[0].is_pinned()


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["train", "float"])
def test_pinned_batches_hold_the_same_values(remote, name):
    for pinned, plain in zip(remote(name, pin_memory=True), remote(name), strict=True):
        assert all(
            ours.is_pinned() and torch.equal(ours, theirs) for ours, theirs in zip(pinned, plain, strict=True)
        )


@pytest.mark.cuda
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", ["train", "float"])
def test_cuda_batches_are_right_on_a_busy_stream_of_the_trainers(remote, name, channels_last):
    expected, sums = list(remote(name, batch_size=4)), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for images, labels in remote(name, batch_size=4, device="cuda", channels_last=channels_last):
            assert labels.is_cuda
            assert images.is_contiguous(memory_format=torch.channels_last) == channels_last
            torch.cuda._sleep(20_000_000)  # The batch is dropped long before the GPU gets to read it.
            sums.append(images + 0)
    torch.cuda.synchronize()
    for ours, (theirs, _) in zip(sums, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs)
