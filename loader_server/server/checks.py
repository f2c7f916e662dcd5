"""Whether a request can be served."""

import numpy as np

from loader_protocol.messages import MAX_BATCH, MAX_INDEX, MAX_PENDING, MAX_REPEATS, Refusal, Request
from loader_server.config.params import read_params
from loader_server.errors import ServerError
from loader_server.server.state import Client
from loader_server.workers.messages import INDEX_BITS


def read_request(request: Request, client: Client) -> tuple[list[int], str] | Refusal:
    """Its keys, and its parameters as `read_params` gives them."""

    def refusal(problem: str) -> Refusal:
        return Refusal("invalid", f"The server refuses a request: {problem}.", request.id)

    info = client.summary.info
    count, odd = divmod(len(request.positions), 8)
    if odd or not 0 < count <= MAX_BATCH or len(request.indices) != len(request.positions):
        return refusal(f"it must hold 1 to {MAX_BATCH:,} positions, and as many indices")
    if request.id in client.jobs:
        return refusal("its id is in use")
    if len(client.jobs) + client.unsent >= MAX_PENDING:
        return refusal(f"{MAX_PENDING} are waiting already")
    if request.field and request.field not in info.fields:
        return refusal(f"{info.name} has no field {request.field!r:.100}")
    if bool(request.fetch) != bool(client.summary.secret):
        return refusal("a fetch is for a DataLoader's own server, which takes nothing else")
    if request.fetch:  # It comes from this server's parent.
        return [int.from_bytes(request.positions, "little") << INDEX_BITS], ""
    positions, indices = np.frombuffer(request.positions, "<i8"), np.frombuffer(request.indices, "<i8")
    if not 0 <= request.epoch < MAX_INDEX:
        return refusal(f"its epoch must be from 0 to {MAX_INDEX - 1}")
    if positions[0] < 0 or positions[-1] >= MAX_INDEX or (positions[1:] <= positions[:-1]).any():
        return refusal(f"its positions must rise, from 0 to at most {MAX_INDEX - 1}")
    if indices.min() < 0 or indices.max() >= info.size:
        return refusal(f"the indices of {info.name} run from 0 to {info.size - 1}")
    if not (0 < request.repeats <= MAX_REPEATS and request.stride > 0):
        return refusal(f"its repeats must be from 1 to {MAX_REPEATS}, and its stride above 0")
    try:
        params = read_params(request.params, client.summary.params)
    except ServerError as error:
        return Refusal("invalid", f"{info.name}: {error}", request.id)
    return (positions << INDEX_BITS | indices).tolist(), params
