import re
import runpy

import pytest

from tests.kit import ROOT


@pytest.mark.parametrize(("name", "lines"), [("segmentation", 12), ("detection", 6), ("captions", 4)])
def test_the_loss_falls(name, lines, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    # Whatever the seed and the CPU, all fall to about half or less. Without learning they stay level.
    assert len(losses) == lines and losses[-1] < 0.8 * losses[0]
