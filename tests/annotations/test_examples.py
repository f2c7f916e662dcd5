import re
import runpy

import numpy as np
import pytest
import torch

from tests.kit import ROOT


@pytest.fixture
def one_thread():
    """Other tests run at the same time, and torch's threads wait badly."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("name", "steps"), [("segmentation", 12), ("detection", 8)])
def test_the_loss_falls(name, steps, capsys, one_thread):
    runpy.run_path(ROOT / "examples" / f"{name}.py", run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == steps and np.mean(losses[-3:]) < 0.8 * np.mean(losses[:3])
