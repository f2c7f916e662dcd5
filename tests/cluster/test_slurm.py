"""examples/slurm on a real SLURM, whose nodes are namespaces and whose GPUs are only declared."""

import contextlib
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.cluster import network
from tests.kit import ROOT, wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("slurm")]

CONFIG = """
ClusterName=test
SlurmctldHost=switch
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
GresTypes=gpu
NodeName=gpu[1-2] CPUs=2 Gres=gpu:1
NodeName=cpu[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
NODES = ["gpu1", "gpu2", "cpu1", "cpu2"]


@pytest.fixture(scope="module")
def sbatch(private_folders, photos):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))) or not network.allowed():
        pytest.skip("this needs SLURM, MUNGE, iproute2, and the right to make namespaces")
    with contextlib.closing(network.Network()) as lan:
        folder, switch = lan.folder, lan.switch
        nodes = [lan.add(node) for node in NODES]
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "gres.conf").write_text("NodeName=gpu[1-2] Name=gpu File=/dev/zero\n")
        (folder / "munge.key").write_bytes(os.urandom(64))
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = {**lan.environment, "SLURM_CONF": f"{folder}/slurm.conf", "PHOTOS": str(photos), "PATH": path}
        files = {
            "socket": "socket",
            "key-file": "key",
            "pid-file": "pid",
            "seed-file": "seed",
            "log-file": "log",
        }
        switch.run(
            "munged", "--force", *(f"--{option}={folder}/munge.{end}" for option, end in files.items())
        )
        switch.run("slurmctld", env=env)
        for node in nodes:
            node.run("slurmd", "-N", node.name, env=env)

        def submit(script):
            """Run an example, shrunk to these nodes, and give its output."""
            work = shutil.copytree(ROOT / "examples" / "slurm", folder / script)
            text = re.sub(r"--cpus-per-task=\d+", "--cpus-per-task=2", (work / script).read_text())
            text = re.sub(
                r"--nodes=\d+", "--nodes=2", re.sub(r"--gpus-per-node=\d+", "--gpus-per-node=1", text)
            )
            (work / script).write_text(text)
            job = switch.start(
                "sbatch", "--wait", f"--chdir={work}", "--output=out.txt", work / script, env=env
            )
            try:
                assert job.wait(120) == 0
            finally:
                print(*(log.read_text() for log in [*folder.glob("slurm*.log"), *work.glob("*.txt")]))
            wait_until(lambda: not any(node.processes("loader_server") for node in nodes))
            return (work / "out.txt").read_text()

        yield submit


@pytest.mark.parametrize(("script", "address"), [("beside.sbatch", "ipc://"), ("feeders.sbatch", "tcp://")])
def test_an_example_trains_on_every_image_and_leaves_no_server(sbatch, script, address):
    output = sbatch(script)
    assert len(re.findall(f"loader-server ready .*{address}", output)) == 2
    assert "epoch 0: 100 images on 2 ranks" in output and "epoch 1: 100 images on 2 ranks" in output
