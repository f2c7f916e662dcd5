"""With a libjpeg that is not the expected one, the same bytes are served and the log says why, once."""

import ctypes
import os
import signal
import time

import pytest
import torch

from loader_server.decode import libjpeg, self_check
from loader_server.runtime import subprocesses
from tests.kit import InProcess, folder_dataset


class Shifted(ctypes.Structure):
    _fields_ = (*libjpeg._Codec._fields_[:3], ("_new", ctypes.c_int), *libjpeg._Codec._fields_[3:])


FAULTS = {
    "no libjpeg-turbo": ("AVAILABLE", False),
    "another struct size": ("_DECOMPRESS_BYTES", 8),
    "shifted fields": ("_Codec", Shifted),
    "other colours": ("_RGB", 8),
    "a segfault": ("decode", lambda *_: ctypes.string_at(1, 1)),
    "a hang": ("decode", lambda *_: time.sleep(60)),
}


class ChildOnly:
    def __init__(self, library):
        self._library, self._parent = library, os.getpid()

    def __getattr__(self, name):
        assert os.getpid() != self._parent, "the parent called into libjpeg"
        return getattr(self._library, name)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_window_decoder_is_never_used(fault, photos, monkeypatch, request):
    def images():
        served = InProcess(folder_dataset(photos)).samples(range(6))
        return torch.stack([image for image, _ in served])

    expected, said = images(), []
    request.addfinalizer(self_check.check_window_decoder.cache_clear)
    self_check.check_window_decoder.cache_clear()
    monkeypatch.setattr(libjpeg, "AVAILABLE", True)
    monkeypatch.setattr(libjpeg, *FAULTS[fault])
    monkeypatch.setattr(libjpeg, "_lib", ChildOnly(libjpeg._lib))
    monkeypatch.setattr(subprocesses, "_CHECK_SECONDS", 1)
    monkeypatch.setattr(self_check.log, "warning", lambda text, *values: said.append(text % values))
    assert torch.equal(images(), expected) and torch.equal(images(), expected)
    assert len(said) == 1 and "decoded whole" in said[0]
    assert not libjpeg.AVAILABLE


def test_it_passes_in_a_program_that_ignores_sigchld():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert subprocesses.passes_in_subprocess(lambda: True)
        assert not subprocesses.passes_in_subprocess(lambda: False)
    finally:
        signal.signal(signal.SIGCHLD, before)
