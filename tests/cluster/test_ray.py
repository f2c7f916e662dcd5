"""`--ray` on a real cluster. The tests share it: each takes away the nodes that it added."""

import json
import re
import signal
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import psutil
import pytest

import loader_server
from loader_client import LoaderError, RemoteDataset
from loader_protocol.keys import key_path, read_key
from loader_server.errors import ServerError
from loader_server.server.probe import ask_report
from tests.cluster import network
from tests.cluster.ray_cluster import RayCluster
from tests.cluster.streams import digest_while
from tests.kit import alive, folder_dataset, wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("ray"), pytest.mark.timeout(300)]

MODULE = """
import numpy as np
from my_helper import SIZE

class Noise:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return np.random.randint(0, 256, (3, 8, 8), np.uint8), index
"""


def load(server, name="train"):
    return RemoteDataset(server, name, batch_size=2, shuffle=True, seed=5, timeout=60)


def digest_of(server, name="train", epoch=0, event=lambda: None):
    with load(server, name) as dataset:
        return digest_while(dataset, epoch, event)


@pytest.fixture(scope="module")
def cluster(private_folders, photos, tmp_path_factory):
    if not find_spec("ray") or not network.allowed():
        pytest.skip("this needs Ray, iproute2, and the right to make namespaces")
    project = tmp_path_factory.mktemp("project")
    (project / "my_data.py").write_text(MODULE)
    (project / "my_helper.py").write_text("SIZE = 60")
    datasets = {
        "train": folder_dataset(photos),
        "mine": {"source": {"type": "python", "factory": "my_data:Noise"}},
    }
    config = project / "data.yaml"
    config.write_text(json.dumps({"datasets": datasets}))
    lan = network.Network()
    try:
        ray = RayCluster(lan)
        # One node shares the project's folder, and the other must be sent the modules.
        one, two = ray.add("one"), ray.add("two", hidden=[project], options=["--labels=role=second"])
        with loader_server.start(config, workers=1) as local, ray.network.switch.inside():
            first = f"tcp://{ray.head.ip}:5555"
            site = SimpleNamespace(ray=ray, one=one, two=two, command=None, config=config, first=first)
            site.expected = lambda name="train", epoch=0: digest_of(local.address, name, epoch)
            yield site
    finally:
        print(*(log.read_text() for log in sorted(lan.folder.glob("*/*.log"))), sep="\n")
        lan.close()


@pytest.fixture
def site(cluster):
    """The command runs, and both nodes serve, whatever the test before did to them."""
    if not is_running(cluster.command):
        cluster.command = cluster.ray.serve(cluster.config)
    await_members(cluster, cluster.one, cluster.two)
    return cluster


@pytest.fixture
def add_node(site):
    """`add_node(name)` adds a node that is gone, also in Ray's eyes, when the test ends."""
    hosts = []

    def add(name, **options):
        hosts.append(site.ray.add(name, **options))
        return hosts[-1]

    yield add
    for host in hosts:
        site.ray.remove(host)


def is_running(command):
    return command is not None and command.poll() is None


def address(host):
    return f"tcp://{host.ip}:5556"


def report(server):
    try:
        return ask_report(server, timeout=1)
    except ServerError:
        return None


def await_members(site, *hosts):
    def listed():
        found = report(site.first)
        return found and not found.absent and sorted(found.members) == sorted(map(address, hosts))

    wait_until(lambda: listed() and all(report(address(host)) for host in hosts), 120)


def await_trainer(host):
    wait_until(lambda: (found := report(address(host))) and found.trainers, 60)


def await_use(site, dataset, host):
    """Run epochs, each of them right, until this host has had a share."""
    await_trainer(host)
    before, epochs = ask_report(address(host)).delivered, iter(range(1, 10**6))

    def used():
        epoch = next(epochs)
        assert digest_while(dataset, epoch) == site.expected(epoch=epoch)
        return ask_report(address(host)).delivered > before

    wait_until(used, 60)


def signal_command(site, number):
    psutil.Process(site.command.pid).children()[0].send_signal(number)
    return site.command.wait(30)


def leftovers(site, host):
    folders = (site.ray.folder / host.name).glob("loader-node-*")
    return [*host.processes("loader_server."), *host.processes("ray::Node"), *folders]


def test_the_stream_is_that_of_one_local_server(site):
    before = {host: ask_report(address(host)).delivered for host in (site.one, site.two)}
    assert digest_of(site.first, "mine") == site.expected("mine")

    def both_have_had_a_share():  # A node that is slow to answer may be left out of an epoch.
        assert digest_of(site.first) == site.expected()
        return all(ask_report(address(host)).delivered > count + 40 for host, count in before.items())

    wait_until(both_have_had_a_share, 60)


def test_status_shows_every_node(site):
    shown = site.ray.head.run(sys.executable, "-m", "loader_server", "status", "--address", site.first)
    assert {"one", "two"} <= set(re.findall(r"\w+", shown)), shown


def test_an_edited_module_turns_new_trainers_away(site):
    module = site.config.parent / "my_data.py"
    module.write_text(MODULE + "EDITED = True")
    try:
        with pytest.raises(LoaderError, match=r"my_data\.py has changed"):
            len(load(site.first, "mine"))
    finally:
        module.write_text(MODULE)


def test_cpus_are_reserved_and_the_key_is_kept_nowhere(site):
    shown = site.ray.python(
        "from ray._private.state import state\n"
        "print('free', ray.available_resources().get('CPU', 0), 'of', ray.cluster_resources()['CPU'])\n"
        "tables = state._connect_and_get_accessor()\n"
        "print(tables.get_job_table(), tables.get_actor_table(None, None), tables.get_task_events())\n"
    )
    assert "free 0 of 2" in shown and "loader_server.cluster.node" in shown
    files = [path for path in site.ray.folder.rglob("*") if not path.is_symlink() and path.is_file()]
    assert any(path.name.startswith("worker-") for path in files)
    texts = [shown.encode(), *(path.read_bytes() for path in files)]
    for host in site.ray.network.hosts:
        texts += [repr(process.as_dict(["cmdline", "environ"])).encode() for process in host.processes("ray")]
    secret = read_key(key_path()).secret
    for form in (secret, secret.hex().encode(), repr(secret)[2:-1].encode()):
        assert not any(form in text for text in texts)


def test_a_killed_actor_is_restarted_at_the_same_address(site):
    [actor], old = site.one.processes("ray::Node"), site.one.processes("server.running")
    with load(site.first) as dataset:
        assert digest_while(dataset, 0, actor.kill) == site.expected()
        wait_until(lambda: old and not any(map(alive, old)))
        await_use(site, dataset, site.one)


def test_a_node_is_cut_off_and_restored(site):
    with load(site.first) as dataset:
        try:
            assert digest_while(dataset, 0, lambda: site.ray.network.cut(site.two)) == site.expected()
        finally:
            site.ray.network.restore(site.two)
        await_use(site, dataset, site.two)


def test_a_node_joins_and_dies_in_mid_epoch_and_leaves_the_list(site, add_node):
    def join():
        site.three = add_node("three")
        await_trainer(site.three)

    with load(site.first) as dataset:
        assert digest_while(dataset, 0, join) == site.expected()
        assert ask_report(address(site.three)).delivered
        assert digest_while(dataset, 1, site.three.kill) == site.expected(epoch=1)
    await_members(site, site.one, site.two)


def test_a_node_without_the_data_is_named_and_only_it_leaves_when_the_command_dies(site, add_node, photos):
    blind = add_node("blind", hidden=[photos])
    named = f"Node blind ({blind.ip}) cannot serve"

    def naming_the_data():
        return [line for line in ask_report(site.first).absent if named in line and str(photos) in line]

    [line] = wait_until(naming_the_data, 120)
    wait_until(lambda: line in site.command.log.read_text())
    assert address(blind) not in ask_report(site.first).members

    with load(site.first) as dataset:
        assert digest_while(dataset, 0, lambda: signal_command(site, signal.SIGKILL)) == site.expected()
        wait_until(lambda: not leftovers(site, blind), 60)  # It has no trainer, so its lease runs out.
        site.ray.remove(blind)
        assert digest_while(dataset, 1) == site.expected(epoch=1)
        [old] = site.one.processes("server.running")
        site.command = site.ray.serve(site.config)
        wait_until(lambda: not old.is_running(), 60)
        await_use(site, dataset, site.one)


def test_stopping_the_command_removes_everything(site):
    assert signal_command(site, signal.SIGTERM) == 0
    wait_until(lambda: not leftovers(site, site.one) and not leftovers(site, site.two))
    assert not list(site.ray.folder.glob("head/loader-server-*/*.sock"))
    assert "[]" in site.ray.python("print(ray.util.list_named_actors(all_namespaces=True))").splitlines()


def test_a_config_that_no_chosen_node_can_serve_is_an_error(cluster, tmp_path):
    if is_running(cluster.command):  # It holds the port and the nodes' CPUs.
        signal_command(cluster, signal.SIGTERM)
    config = tmp_path / "data.yaml"
    config.write_text(json.dumps({"datasets": {"train": folder_dataset(tmp_path / "nowhere")}}))
    command = cluster.ray.serve(config, "--ray", "auto", "--ray-label", "role=second")
    assert command.wait(120) == 1
    said = command.log.read_text()
    assert "No node can serve" in said and "Node two" in said and "nowhere" in said
    assert "Node one" not in said and "Traceback" not in said
    wait_until(lambda: not leftovers(cluster, cluster.two))


def test_a_wrong_ray_address_is_refused(cluster):
    command = cluster.ray.serve(cluster.config, "--ray", f"{cluster.ray.head.ip}:1")
    assert command.wait(60) == 1
    assert "Cannot join the Ray cluster" in command.log.read_text()
