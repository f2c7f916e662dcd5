"""One message of each kind, and a layout. PROTOCOL.md holds their bytes."""

import struct

from loader_protocol.codec import pack_layout
from loader_protocol.messages import (
    Batch,
    Beat,
    Bye,
    Cancel,
    Confirm,
    DatasetInfo,
    Hello,
    Refusal,
    Request,
    Status,
    Welcome,
)
from loader_protocol.report import CacheReport, DatasetReport, Report, TrainerReport
from loader_protocol.samples import Finish, Layout, Run

LAYOUT = Layout(
    "tuple",
    (
        Layout("tensor", shape=(1, 1, 2), finish=Finish("float32", (0.5,), (-1.0,))),
        Layout("number", dtype="int64"),
        Layout("value"),
    ),
)
ARRAYS = [memoryview(b"\1\2"), memoryview(struct.pack("<q", 1))]
MESSAGES = [
    Hello("train", "a:1#0", returning=True),
    Welcome(DatasetInfo("train", 9, "f", "c", "r", "l", ["cat"], [17], ["paths"]), 12, 2, [], {"V": "d"}),
    Request(7, -1, 2, struct.pack("<2q", 0, 1), struct.pack("<2q", 8, 3), guess=True, waited=0.5),
    Confirm(7),
    Cancel(7),
    Batch(7, [Run(1, pack_layout(LAYOUT), ARRAYS, [["hi"]]), Run(1, bad="cut short")], shared=1),
    Refusal("sample", "why", 7),
    Beat(["tcp://b:1"]),
    Bye(),
    Status(),
    Report(
        "h", 1.0, True, ["ipc://s"], [], [40], 0, 0.5, 0.25, 8, 16, 1, 2, CacheReport(1, 2, 3, 4, 5),
        [DatasetReport("train", 9, 0)], [TrainerReport("a:1#0", "train", 2, 1, 16, 8, 0.5, 0)],
    ),
]  # fmt: skip
