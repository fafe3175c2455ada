"""What the front end and the schedulers tell each other, as JSON.

It rides on SGLang's request to destroy a weight-update group: in every release, that takes a string to all ranks,
brings one back, and waits for no lock.
"""

import msgspec

PREFIX = "fp8sync:"  # begins the group's name, and a `WorkerCall` or null follows


class State(msgspec.Struct):
    """What the ranks of one replica have agreed on."""

    ranks: list[int]
    why_not_serve: str | None
    is_asleep: bool
    was_written: bool  # during this call
    weight_version: int
