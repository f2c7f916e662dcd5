"""One actor on each chosen node. Ray places and restarts them; this briefs them and hears how they are."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from loader_protocol.keys import Key
from loader_server.cluster.choice import NodeInfo
from loader_server.cluster.node import Node, NodeSpec, State

LEASE_SECONDS = 300.0
"""How long nodes stay without the command and without a trainer."""
_STOP_SECONDS = 5.0
_SLOW_SECONDS = 30.0
_RECREATE_SECONDS = 10.0


@dataclass
class ActorState:
    node_info: NodeInfo
    actor: Any
    question: Any
    """The call that has not been answered yet."""
    state: State | None = None
    created: float = field(default_factory=time.monotonic)

    @property
    def trouble(self) -> str:
        if self.state:
            return self.state.trouble
        if time.monotonic() > self.created + _SLOW_SECONDS:
            return (
                f"Ray has not found {self.node_info.workers} free CPUs there. Free them, or lower --workers."
            )
        return ""


class Actors:
    def __init__(self, owner: str, spec: Callable[[NodeInfo], NodeSpec], key: Key | None) -> None:
        """`owner` is the same whenever this command is run again, so that it can clear up after a killed one."""
        self.entries: dict[str, ActorState] = {}
        self._owner = owner
        self._spec = spec
        self._key = key
        self._actor_class: Any = ray.remote(Node)
        left = [name for name in ray.util.list_named_actors() if name.startswith(owner)]
        _stop([ray.get_actor(name) for name in left], [])

    def tick(self, node_infos: list[NodeInfo]) -> None:
        for gone in self.entries.keys() - {node_info.id for node_info in node_infos}:
            ray.kill(self.entries.pop(gone).actor)
        for node_info in node_infos:
            if node_info.id not in self.entries:
                actor = self._create(node_info)
                self.entries[node_info.id] = ActorState(node_info, actor, actor.poll.remote())
            elif ray.wait([self.entries[node_info.id].question], timeout=0)[0]:
                self._hear(self.entries[node_info.id])

    def close(self) -> None:
        entries, self.entries = self.entries.values(), {}
        _stop(
            [entry.actor for entry in entries if entry.state],
            [entry.actor for entry in entries if not entry.state],
        )

    def _create(self, node_info: NodeInfo) -> Any:
        name = uuid.uuid4().hex[:8]
        return self._actor_class.options(
            name=f"{self._owner}-{name}",
            lifetime="detached",  # Or the loss of the command's host would end every run.
            num_cpus=node_info.workers,
            max_restarts=-1,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_info.id, soft=False),
        ).remote(name, LEASE_SECONDS, _leave)

    def _hear(self, entry: ActorState) -> None:
        try:
            entry.state = ray.get(entry.question)
        except ActorUnavailableError:  # It is cut off or restarting. Trainers can tell for themselves.
            pass
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            entry.state = State(configured=True, trouble=f"Ray cannot run loader-server there: {cause}")
            if time.monotonic() < entry.created + _RECREATE_SECONDS:
                return
            ray.kill(entry.actor)
            entry.actor, entry.created = self._create(entry.node_info), time.monotonic()
        if entry.state and not entry.state.configured:
            entry.question = entry.actor.configure.remote(self._spec(entry.node_info), self._key)
        else:
            entry.question = entry.actor.poll.remote()


def _stop(running: list[Any], unborn: list[Any]) -> None:
    if stops := [actor.stop.remote() for actor in running]:
        ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
    for actor in (*running, *unborn):
        ray.kill(actor)


def _leave() -> None:
    ray.kill(ray.get_runtime_context().current_actor)
