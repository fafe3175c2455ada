"""The steps of an update that all trainer ranks take together on each `GroupLink`."""

import functools
from collections.abc import Mapping

import torch

from fp8sync.bridge.errors import Failure
from fp8sync.bridge.links.group import GroupLink, Members
from fp8sync.bridge.sender.participants import Participants
from fp8sync.bridge.sender.records import Tally, Trouble


class GroupSteps:
    """Works the `links` that any of `engines` use, one after the other. For other engines it does nothing."""

    def __init__(self, engines: Participants, links: Mapping[str, GroupLink], device: torch.device) -> None:
        self._engines = engines
        self._links = links if engines.is_group else {}
        self._device = device

    async def attach(self) -> None:
        """Make the communicators that any rank lacks."""
        for name in self._links:
            if self._engines.using(name):
                await self._attach(name)

    async def renew(self) -> None:
        """After `attach`: replace those communicators that cannot do without an engine that has left since."""
        for name, link in self._links.items():
            members = self._engines.using(name)
            if members and not link.serves(members):
                await self._attach(name)
                await self._engines.vote(self._engines.leader.settle)

    async def _attach(self, name: str) -> None:
        engines, link = self._engines, self._links[name]
        tally = Tally({}, needs_rendezvous=not link.serves(engines.using(name)))
        verdict = await engines.vote(functools.partial(engines.leader.meet, name, engines.using(name)), tally)
        members = engines.using(name)
        if verdict.rendezvous is None or not members:
            return
        link.device = self._device
        try:
            failures = await link.attach(verdict.rendezvous, members)
        except Exception as error:
            self._fail_together(link, members, error, name)
        else:
            engines.troubles |= {engine: Trouble(failure, link=name) for engine, failure in failures.items()}

    async def send(self) -> int:
        """Move the data. Returns the bytes that have left this rank."""
        await self.renew()  # if a member has failed to pause
        left = 0
        for name, link in self._links.items():
            members = self._engines.using(name)
            if not members:
                continue
            try:
                nbytes, failures = await link.send(members)
            except Exception as error:
                self._fail_together(link, members, error)
            else:
                left += nbytes
                self._engines.troubles |= {engine: Trouble(failure) for engine, failure in failures.items()}
            # NCCL may buffer a send, so a seal could otherwise reach a receiver before its data.
            await self._engines.vote(self._engines.leader.settle)
        return left

    def _fail_together(self, link: GroupLink, members: Members, error: Exception, name: str | None = None) -> None:
        link.close()
        trouble = Trouble(Failure.of(error), name, in_exchange=len(members) > 1)
        self._engines.troubles |= dict.fromkeys(members, trouble)
