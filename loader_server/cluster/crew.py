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
from loader_server.cluster.choice import Place
from loader_server.cluster.node import Node, Orders, State

LEASE_SECONDS = 300.0
"""How long nodes stay without the command and without a trainer."""
_STOP_SECONDS = 5.0
_SLOW_SECONDS = 30.0
_REHIRE_SECONDS = 10.0


@dataclass
class Post:
    place: Place
    actor: Any
    question: Any
    """The call that has not been answered yet."""
    state: State | None = None
    hired: float = field(default_factory=time.monotonic)

    @property
    def trouble(self) -> str:
        if self.state:
            return self.state.trouble
        if time.monotonic() > self.hired + _SLOW_SECONDS:
            return (
                f"Ray has not found {self.place.loaders} free CPUs there yet. Free them, or lower --workers."
            )
        return ""


class Crew:
    def __init__(self, owner: str, orders: Callable[[Place], Orders], key: Key | None) -> None:
        """`owner` is the same whenever this command is run again, so that it can clear up after a killed one."""
        self.posts: dict[str, Post] = {}
        self._owner = owner
        self._orders = orders
        self._key = key
        self._actors: Any = ray.remote(Node)
        left = [name for name in ray.util.list_named_actors() if name.startswith(owner)]
        _dismiss([ray.get_actor(name) for name in left], [])

    def tick(self, places: list[Place]) -> None:
        for gone in self.posts.keys() - {place.id for place in places}:
            ray.kill(self.posts.pop(gone).actor)
        for place in places:
            if place.id not in self.posts:
                actor = self._hire(place)
                self.posts[place.id] = Post(place, actor, actor.poll.remote())
            elif ray.wait([self.posts[place.id].question], timeout=0)[0]:
                self._hear(self.posts[place.id])

    def close(self) -> None:
        posts, self.posts = self.posts.values(), {}
        _dismiss(
            [post.actor for post in posts if post.state], [post.actor for post in posts if not post.state]
        )

    def _hire(self, place: Place) -> Any:
        name = uuid.uuid4().hex[:8]
        return self._actors.options(
            name=f"{self._owner}-{name}",
            lifetime="detached",  # Or the loss of the command's host would end every run.
            num_cpus=place.loaders,
            max_restarts=-1,
            scheduling_strategy=NodeAffinitySchedulingStrategy(place.id, soft=False),
        ).remote(name, LEASE_SECONDS, _leave)

    def _hear(self, post: Post) -> None:
        try:
            post.state = ray.get(post.question)
        except ActorUnavailableError:  # It is cut off or restarting. Trainers can tell for themselves.
            pass
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            post.state = State(briefed=True, trouble=f"Ray cannot run loader-server there: {cause}")
            if time.monotonic() < post.hired + _REHIRE_SECONDS:
                return
            ray.kill(post.actor)
            post.actor, post.hired = self._hire(post.place), time.monotonic()
        if post.state and not post.state.briefed:
            post.question = post.actor.brief.remote(self._orders(post.place), self._key)
        else:
            post.question = post.actor.poll.remote()


def _dismiss(running: list[Any], unborn: list[Any]) -> None:
    if stops := [actor.stop.remote() for actor in running]:
        ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
    for actor in (*running, *unborn):
        ray.kill(actor)


def _leave() -> None:
    ray.kill(ray.get_runtime_context().current_actor)
