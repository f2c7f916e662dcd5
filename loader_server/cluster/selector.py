"""Which nodes of a Ray cluster get a server, and how many workers each."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from loader_server.errors import ServerError


class NodeInfo(NamedTuple):
    id: str
    name: str
    host: str
    workers: int


class NodeSelector(NamedTuple):
    label: tuple[str, str] | None
    workers: int | None

    @classmethod
    def parse(cls, label: str | None, workers: int | str) -> "NodeSelector":
        key, _, value = (part.strip() for part in (label or "").partition("="))
        if label is not None and not (key and value):
            raise ServerError(f"--ray-label should be KEY=VALUE, such as role=worker, not {label!r}.")
        return cls((key, value) if label else None, workers if isinstance(workers, int) else None)

    def among(self, nodes: Iterable[Mapping[str, Any]]) -> list[NodeInfo]:
        """The chosen ones of `ray.nodes()`. Unless a label says so, GPU nodes keep their CPUs for trainers."""
        chosen = []
        for node in nodes:
            cpus, host = int(node["Resources"].get("CPU", 0)), node["NodeManagerAddress"]
            wanted = self.label in node["Labels"].items() if self.label else not node["Resources"].get("GPU")
            if node["Alive"] and cpus and wanted:
                name = f"{node['NodeManagerHostname']} ({host})"
                chosen.append(NodeInfo(node["NodeID"], name, host, min(cpus, self.workers or cpus)))
        return chosen

    def explain_none(self) -> str:
        if self.label:
            key, value = self.label
            return f"No Ray node has CPUs and the label {key}={value}. Add one, or change --ray-label."
        return "No Ray node has CPUs and no GPU. Add one, or choose nodes with --ray-label."
