"""One actor on each chosen node. Ray places and restarts them; this configures them and polls their state."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from loader_protocol.keys import Key
from loader_server.cluster.node import Node, NodeSpec, State
from loader_server.cluster.selector import NodeInfo

LEASE_SECONDS = 300.0
"""How long nodes stay without the command and without a trainer."""
_STOP_SECONDS = 5.0
_SLOW_SECONDS = 30.0
_RECREATE_SECONDS = 10.0


@dataclass
class ActorHandle:
    node: NodeInfo
    actor: Any
    pending: Any
    """The call that has not been answered yet."""
    state: State | None = None
    created: float = field(default_factory=time.monotonic)

    @property
    def trouble(self) -> str:
        if self.state:
            return self.state.trouble
        if time.monotonic() > self.created + _SLOW_SECONDS:
            return f"Ray has not found {self.node.workers} free CPUs there. Free them, or lower --workers."
        return ""


class Actors:
    def __init__(self, owner: str, spec: Callable[[NodeInfo], NodeSpec], key: Key | None) -> None:
        """`owner` is the same whenever this command is run again, so that it can clear up after a killed one."""
        self.handles: dict[str, ActorHandle] = {}
        self._owner = owner
        self._spec = spec
        self._key = key
        self._actor_class: Any = ray.remote(Node)
        left = [name for name in ray.util.list_named_actors() if name.startswith(owner)]
        _stop([ray.get_actor(name) for name in left], [])

    def tick(self, nodes: list[NodeInfo]) -> None:
        for gone in self.handles.keys() - {node.id for node in nodes}:
            ray.kill(self.handles.pop(gone).actor)
        for node in nodes:
            if node.id not in self.handles:
                actor = self._create(node)
                self.handles[node.id] = ActorHandle(node, actor, actor.poll.remote())
            elif ray.wait([self.handles[node.id].pending], timeout=0)[0]:
                self._collect(self.handles[node.id])

    def close(self) -> None:
        running = [handle.actor for handle in self.handles.values() if handle.state]
        _stop(running, [handle.actor for handle in self.handles.values() if not handle.state])

    def _create(self, node: NodeInfo) -> Any:
        name = uuid.uuid4().hex[:8]
        return self._actor_class.options(
            name=f"{self._owner}-{name}",
            lifetime="detached",  # Or the loss of the command's host would end every run.
            num_cpus=node.workers,
            max_restarts=-1,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
        ).remote(name, LEASE_SECONDS, _leave)

    def _collect(self, handle: ActorHandle) -> None:
        try:
            handle.state = ray.get(handle.pending)
        except ActorUnavailableError:  # It is cut off or restarting. Trainers can tell for themselves.
            pass
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            handle.state = State(configured=True, trouble=f"Ray cannot run loader-server there: {cause}")
            if time.monotonic() < handle.created + _RECREATE_SECONDS:
                return
            ray.kill(handle.actor)
            handle.actor, handle.created = self._create(handle.node), time.monotonic()
        if handle.state and not handle.state.configured:
            handle.pending = handle.actor.configure.remote(self._spec(handle.node), self._key)
        else:
            handle.pending = handle.actor.poll.remote()


def _stop(running: list[Any], unstarted: list[Any]) -> None:
    if stops := [actor.stop.remote() for actor in running]:
        ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
    for actor in (*running, *unstarted):
        ray.kill(actor)


def _leave() -> None:
    ray.kill(ray.get_runtime_context().current_actor)
