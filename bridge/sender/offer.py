"""What the first rank offers an engine's receivers, and what it makes of their plans."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, cast

import msgspec

from fp8sync.bridge import links
from fp8sync.bridge.errors import InputError, PeerError, RefusedError, some
from fp8sync.bridge.formats import Recipe, forward_dtype
from fp8sync.bridge.links.base import Pair
from fp8sync.bridge.options import Options
from fp8sync.bridge.plan.catalog import Catalog, build_catalog, without
from fp8sync.bridge.plan.planner import Way, summarize_ways
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.sender import claims
from fp8sync.bridge.sender.handles import Located
from fp8sync.bridge.sender.records import Endpoint, Manifest, Wiring
from fp8sync.transport.site import Site


class Trainer:
    """All trainer ranks together."""

    def __init__(self, manifests: Sequence[Manifest], recipe: Recipe, options: Options) -> None:
        everything = build_catalog([manifest.regions for manifest in manifests])
        self.catalog, self.left_out = without(everything, options.leave_out)
        if not self.catalog.entries:
            raise InputError("the source has no tensors")
        self.sites = [manifest.site for manifest in manifests]
        self.converted = {name: how for manifest in manifests for name, how in manifest.converted.items()}
        self.recipe = recipe
        self.encoded = cast(Catalog, msgspec.Raw(msgspec.msgpack.encode(self.catalog)))  # once, for all receivers


class Circumstances(NamedTuple):
    """What the offers to one engine depend on, besides the trainer."""

    located: Located
    config: bytes | None
    used_gpus: Collection[str]  # by other engines
    failed_links: Mapping[str, str]


class Offers:
    """One offer for each of an engine's receivers."""

    def __init__(
        self, trainer: Trainer, welcomes: Sequence[m.Welcome], options: Options, circumstances: Circumstances
    ) -> None:
        self._trainer = trainer
        self._welcomes = welcomes
        self._options = options
        self._circumstances = circumstances
        self._notes: list[list[list[str]]] = []  # on the links, by receiver and trainer rank
        self.messages = [self._offer(welcome.site) for welcome in welcomes]

    def _offer(self, receiver: Site) -> m.Offer:
        trainer, options = self._trainer, self._options
        located, config, used_gpus, failed_links = self._circumstances
        gpu_is_shared = receiver.gpu in used_gpus or any(site.gpu == receiver.gpu for site in trainer.sites)
        pairs = [Pair(sender, receiver, located.networked, gpu_is_shared, options.delta) for sender in trainer.sites]
        choices = [links.choose(pair, located.link or options.link, failed_links) for pair in pairs]
        self._notes.append([choice.notes for choice in choices])
        near = [
            rank
            for rank, choice in enumerate(choices)
            if choice.link.reads_in_place and trainer.sites[rank].gpu == receiver.gpu
        ]
        terms = m.Terms(
            regrid=options.regrid,
            power_of_two=trainer.recipe.power_of_two,
            staged=options.staged,
            delta=options.delta,
            staging_bytes=options.kept_staging_bytes,
            compute_dtype=trainer.recipe.compute_dtype,
        )
        info = m.TrainerInfo(config, tuple(options.accept_config), m.FEATURES)
        return m.Offer(trainer.encoded, [choice.link.name for choice in choices], near, terms, info)

    def wiring(self, session: str, plans: Sequence[m.Planned]) -> Wiring:
        """Check the receivers' plans against each other, and sum them up for all trainer ranks."""
        catalog = self._trainer.catalog
        claims.require_whole_reads(catalog, plans)
        converted = summarize_ways(pair for plan in plans for pair in plan.converted.items())
        self._require_rounding(converted)
        endpoints = [self._endpoint(index, plan) for index, plan in enumerate(plans)]
        unclaimed = set.intersection(*(set(plan.unclaimed) for plan in plans))
        left_out = [entry.spec.name for index, entry in enumerate(catalog.entries) if index in unclaimed]
        ties = {copy: original for plan in plans for copy, original in plan.claims.ties.items()}
        notes = [note for plan in plans for note in plan.notes]
        for by_rank, plan in zip(self._notes, plans, strict=True):
            notes += [note for rank in plan.inflows for note in by_rank[rank]]
        return Wiring(
            session=session,
            endpoints=endpoints,
            converted=self._with_the_sources(converted, {*left_out, *self._trainer.left_out}),
            left_out=(*left_out, *self._trainer.left_out),
            notes=tuple(dict.fromkeys(notes)),
            ties={name: ties[name] for name in left_out if name in ties},
            unverified=tuple(dict.fromkeys(name for plan in plans for name in self._unverified(plan))),
        )

    def _with_the_sources(self, converted: dict[str, str], left_out: Collection[str]) -> dict[str, str]:
        """What a source has done, such as a merge, stands for quantizing too. Any other conversion is added to it."""
        both = dict(converted)
        for name, how in self._trainer.converted.items():
            if name not in left_out:
                is_plain = converted.get(name) in (None, Way.QUANTIZE_AT_SOURCE.value)
                both[name] = how if is_plain else f"{how} and {converted[name]}"
        return both

    def _endpoint(self, index: int, plan: m.Planned) -> Endpoint:
        offered = self.messages[index].links
        if max(plan.inflows, default=0) >= len(offered):
            raise PeerError("the receiver's plan names a rank that does not exist")
        used = {rank: offered[rank] for rank in plan.inflows}
        address = self._circumstances.located.addresses[index]
        return Endpoint(address, self._welcomes[index].features, used, plan.inflows, plan.twins)

    @staticmethod
    def _unverified(plan: m.Planned) -> list[str]:
        """An older receiver lists none, but does say what it converts."""
        on_arrival = [name for name, way in plan.converted.items() if way != Way.QUANTIZE_AT_SOURCE.value]
        return plan.unverified + on_arrival

    def _require_rounding(self, converted: Mapping[str, str]) -> None:
        """An older receiver quantizes FP32 masters as they are, not as the forward pass sees them."""
        if all(m.ROUNDS_FIRST in welcome.features for welcome in self._welcomes):
            return
        compute_dtype = self._trainer.recipe.compute_dtype
        names = [
            spec.name
            for spec in (entry.spec for entry in self._trainer.catalog.entries)
            if converted.get(spec.name) == Way.QUANTIZE_ON_ARRIVAL.value
            and forward_dtype(spec.format.dtype, compute_dtype) != spec.format.dtype
        ]
        if names:
            raise RefusedError(f"its fp8sync is too old to round {some(names, 3)} before it quantizes them: upgrade it")
