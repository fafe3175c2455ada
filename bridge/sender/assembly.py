"""Work on all of a source's ranks that needs no engine, such as an export."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from fp8sync.bridge.errors import Failure
from fp8sync.bridge.formats import Region, TensorSpec
from fp8sync.bridge.heartbeat import Pulse, patiently
from fp8sync.bridge.interfaces import Source
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.options import Options
from fp8sync.bridge.plan.catalog import Catalog, build_catalog
from fp8sync.bridge.protocol.loop import Async
from fp8sync.bridge.sender.agreement import Halted, Team
from fp8sync.bridge.sender.collective import Collective
from fp8sync.bridge.threads import background

T = TypeVar("T")


class Assembly(NamedTuple):
    """One rank's view of the whole source."""

    team: Team
    layout: Layout  # this rank's
    catalog: Catalog  # all ranks'
    pulse: Pulse

    async def on_first_rank(self, work: Callable[[], None]) -> None:
        """Once all ranks have come this far, the first does `work` while the others wait."""

        async def decide(_: list[Any]) -> None:
            work()

        await self.team.agree("assembly", None, None, decide, None)


def assembled(source: Source, options: Options, work: Callable[[Assembly], Async[T]]) -> T:
    """Run `work` on every rank. An error on any is raised on all."""
    with contextlib.closing(Collective(source.group, options, background, lambda: None)) as collective:

        async def merge(manifests: list[list[Region] | Failure]) -> Catalog:
            for manifest in manifests:
                if isinstance(manifest, Failure):
                    raise Halted(manifest)
            return patiently(lambda: build_catalog(manifests), collective.pulse)  # type: ignore[arg-type]

        async def assemble() -> T:
            manifest: list[Region] | Failure
            try:
                layout = source.layout()
                manifest = [held.region for held in layout.held]
            except Exception as error:
                manifest = collective.here(Failure.of(error))
            catalog: Catalog = await collective.team.arrive(manifest, list[Region] | Failure, merge, Catalog)
            return await work(Assembly(collective.team, layout, catalog, collective.pulse))

        return collective.call(assemble)


def gather_specs(source: Source) -> list[TensorSpec]:
    """The whole tensors of which the source's ranks hold parts. Collective."""

    async def specs(assembly: Assembly) -> list[TensorSpec]:
        return [entry.spec for entry in assembly.catalog.entries]

    return assembled(source, Options(), specs)
