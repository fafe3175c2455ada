"""The trainer's ranks agreeing over ZeroMQ: each votes, the first decides, and all hear the same verdict.

A call, such as one sync, starts with an arrival. The first rank pairs its call with each other rank's newest, so
ranks fall into step again after one has missed a call. Within a call, agreements under different labels go on side
by side. An error that concerns the whole call halts it on all ranks.
"""

from fp8sync.bridge.sender.agreement.forming import make_team
from fp8sync.bridge.sender.agreement.team import Halted, Serve, Team

__all__ = ["Halted", "Serve", "Team", "make_team"]
