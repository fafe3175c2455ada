"""The sink that a probe writes to, so that a link can be measured while no weight changes."""

import importlib.metadata
from collections.abc import Sequence

from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.interfaces import Sink
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.scratch import scratch_layout


class ScratchSink(Sink):
    """Stands beside `sink`, on its device. It has memory only while a session lasts."""

    in_place = False

    def __init__(self, sink: Sink) -> None:
        self.device = sink.device
        self._sink = sink

    def describe(self) -> dict[str, str]:
        return {"fp8sync": importlib.metadata.version("fp8sync"), **self._sink.describe()}

    def layout(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        return scratch_layout(offered, self.device)
