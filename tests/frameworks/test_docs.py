import re
import sys

import pytest

from tests.cli.running import write_config
from tests.kit import ROOT, command_line, folder_dataset

pytestmark = pytest.mark.frameworks

USE = """
from transformers import TrainingArguments
from tests.frameworks.jobs.with_transformers import Model

steps = make_trainer(Model(), TrainingArguments("out", use_cpu=True, report_to=[])).train().global_step
print("results:", len(Data().train_dataloader()), len(Data().val_dataloader()), train.stats()["samples"], steps)
"""


def test_the_snippets_of_the_manual_run(tmp_path, photos):
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/frameworks.md").read_text(), re.S | re.M)
    config = write_config(tmp_path, {"datasets": dict.fromkeys(("train", "val"), folder_dataset(photos))})
    script = "\n".join([f"import sys; sys.path.append({str(ROOT)!r})", *snippets, USE])
    done = command_line("run", "--config", config, sys.executable, "-c", script, cwd=tmp_path)
    assert "results: 2 2 300 6" in done.stdout, done.stderr
