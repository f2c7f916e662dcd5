"""Hosts on one machine: each has its own network, processes, mounts and name, and no route out."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.kit import wait_until

_UNSHARE = ["unshare", "--net", "--pid", "--uts", "--ipc", "--mount-proc", "--kill-child"]
_CLONE_NEWNET = 0x40000000


def allowed():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    trial = [*_UNSHARE, "ip", "link", "add", "trial", "type", "veth"]
    return subprocess.run(trial, capture_output=True).returncode == 0


class Host:
    def __init__(self, name, ip):
        self.name, self.ip = name, ip
        # Its first process ends when this one closes the pipe or dies, and the kernel then ends all others.
        self._holder = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", "echo; cat; exit"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline(), "the namespaces could not be made"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self._namespace = os.readlink(f"/proc/{self.pid}/ns/net")
        assert self._namespace != os.readlink("/proc/self/ns/net")
        self._started = []
        self.run("sh", "-ec", 'hostname "$0"; ip link set lo up; mount -t tmpfs none /dev/shm', name)

    def start(self, *command, **options):
        enter = ["nsenter", "--target", self.pid, "--net", "--pid", "--uts", "--ipc", "--mount"]
        process = subprocess.Popen(list(map(str, [*enter, *command])), stdin=subprocess.DEVNULL, **options)
        self._started.append(process)
        return process

    def run(self, *command, **options):
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
        output = process.communicate(timeout=120)[0]
        assert process.returncode == 0, output
        return output

    def processes(self, naming=""):
        """The processes on this host whose command line holds this text."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                here = os.readlink(f"/proc/{process.pid}/ns/net") == self._namespace
                if here and naming in " ".join(process.cmdline()):
                    found.append(process)
        return found

    @contextlib.contextmanager
    def inside(self):
        """Put this thread, and the threads that it starts, on the host's network."""
        with open("/proc/thread-self/ns/net") as home, open(f"/proc/{self.pid}/ns/net") as away:
            assert ctypes.CDLL(None).setns(away.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert ctypes.CDLL(None).setns(home.fileno(), _CLONE_NEWNET) == 0

    def kill(self):
        self._holder.stdin.close()
        self._holder.stdout.close()
        for process in [self._holder, *self._started]:
            wait_until(lambda process=process: process.poll() is not None)


class Network:
    """A switch, which is also a host, and the hosts that are plugged into it.

    All share `folder`. Each has its own `local` folder too, which the others see as `folder / host.name`.
    """

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(dir="/tmp"))
        self.local = self.folder / "local"
        self.local.mkdir()
        self.environment = {
            **os.environ,
            "LOADER_SERVER_SOCKET_DIR": str(self.local),
            "TMPDIR": str(self.local),
        }
        self.switch = Host("switch", "10.77.0.1")
        self.hosts = []
        self._enrol(self.switch)
        script = "ip link add hub type bridge; ip address add 10.77.0.1/24 dev hub; ip link set hub up"
        self.switch.run("sh", "-ec", script)

    def add(self, name):
        host = Host(name, f"10.77.0.{len(self.hosts) + 1}")
        self._enrol(host)
        self._ip("link", "add", name, "master", "hub", "type", "veth", "peer", "eth0", "netns", host.pid)
        host.run("sh", "-ec", 'ip address add "$0"/24 dev eth0; ip link set eth0 up', host.ip)
        self._ip("link", "set", name, "up")
        assert "default" not in host.run("ip", "route")
        return host

    def cut(self, host):
        """Its packets vanish, and neither side is told."""
        self._ip("link", "set", host.name, "nomaster")

    def restore(self, host):
        self._ip("link", "set", host.name, "master", "hub")

    def close(self):
        for host in self.hosts:
            host.kill()
        shutil.rmtree(self.folder)

    def _enrol(self, host):
        self.hosts.append(host)
        names = self.folder / "hosts"
        names.write_text("127.0.0.1 localhost\n" + "".join(f"{h.ip} {h.name}\n" for h in self.hosts))
        host.run("mount", "--bind", names, "/etc/hosts")
        (self.folder / host.name).mkdir()
        host.run("mount", "--bind", self.folder / host.name, self.local)

    def _ip(self, *words):
        subprocess.run(
            list(map(str, ["nsenter", "--target", self.switch.pid, "--net", "ip", *words])), check=True
        )
