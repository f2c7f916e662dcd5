"""A client that speaks the protocol by hand, and a server started as a user would start it."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import psutil
import zmq

from loader_protocol.addresses import LOCAL, endpoint, local_socket
from loader_protocol.codec import decode, encode
from loader_protocol.messages import Beat, Hello, Request
from tests.kit import wait_until


class Peer(contextlib.AbstractContextManager):
    def __init__(self, address, options=None):
        self.context = zmq.Context()
        self.socket = self.context.socket(zmq.DEALER)
        self.socket.rcvtimeo = self.socket.sndtimeo = 30_000
        for option, value in (options or {}).items():
            self.socket.set(option, value)
        self.socket.connect(endpoint(address))

    def send(self, message):
        self.socket.send_multipart(encode(message))

    def receive(self):
        while isinstance(message := decode(self.socket.recv_multipart()), Beat):
            pass
        return message

    def ask(self, message):
        self.send(message)
        return self.receive()

    def greet(self, dataset="train", trainer="peer"):
        return self.ask(Hello(dataset, trainer))

    def __exit__(self, *exception):
        self.context.destroy(linger=0)


def request(positions, indices=None, id=0, seed=0, epoch=0, **fields):
    keys = (
        np.array(each, "<i8").tobytes() for each in (positions, positions if indices is None else indices)
    )
    return Request(id, seed, epoch, *keys, **fields)


class Command(contextlib.AbstractContextManager):
    """`loader-server --config FILE`, in a process group of its own as a shell would make it."""

    def __init__(self, config, *options, **environment):
        self.config = config
        self.address = f"{LOCAL}{local_socket(config)}"
        self.process = subprocess.Popen(
            [sys.executable, "-m", "loader_server", "--config", config, *options],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
            env={**os.environ, **environment},
        )

    def ready(self):
        self.line = self.process.stdout.readline()
        assert self.line, self.process.stderr.read()
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.communicate(timeout=30)


def write_config(folder, config):
    (folder / "data.yaml").write_text(json.dumps(config))
    return folder / "data.yaml"


def family(pid):
    """The server, then its fork server, then the workers."""
    server_process = psutil.Process(pid)
    return [server_process, *server_process.children(recursive=True)]


def await_no_trainers(server):
    return wait_until(lambda: not (status := server.status())["trainers"] and status)
