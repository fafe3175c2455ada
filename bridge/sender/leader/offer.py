"""What the first rank offers an engine's receivers, and what it makes of their plans."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, cast

import msgspec

from fp8sync.bridge import links
from fp8sync.bridge.errors import InputError, PeerError, RefusedError, some
from fp8sync.bridge.formats import Box, Recipe, TensorSpec, uncovered
from fp8sync.bridge.links.base import Pair
from fp8sync.bridge.links.group import Endpoint, Forwarder
from fp8sync.bridge.options import Options
from fp8sync.bridge.plan.catalog import Catalog, build_catalog, without
from fp8sync.bridge.plan.planner import Way, summarize_ways
from fp8sync.bridge.plan.replicas import replica_groups
from fp8sync.bridge.plan.shared_scales import Sharing, pool_for
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.sender.handles import Located
from fp8sync.bridge.sender.records import Manifest, Wiring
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


class _Choices(NamedTuple):
    """The links to one receiver."""

    by_rank: list[links.LinkChoice]
    near: list[int]  # the trainer ranks on its GPU whose memory it reads; the first forwards for the far ones


class Offers:
    """One offer for each of an engine's receivers."""

    def __init__(
        self, trainer: Trainer, welcomes: Sequence[m.Welcome], options: Options, circumstances: Circumstances
    ) -> None:
        self._trainer = trainer
        self._options = options
        self._circumstances = circumstances
        self._welcomes = welcomes
        self._choices = [self._choose(welcome.site) for welcome in welcomes]
        self.messages = [self._offer(choices) for choices in self._choices]

    def _choose(self, receiver: Site) -> _Choices:
        """The ranks on the receiver's GPU come first, since one of them may forward for the others."""
        sites, options = self._trainer.sites, self._options
        located, _, used_gpus, failed_links = self._circumstances
        gpu_is_shared = receiver.gpu in used_gpus or any(site.gpu == receiver.gpu for site in sites)
        forced = located.link or options.link
        wants_patches = options.delta or located.wants_patches

        def choose(rank: int, link: str | None, forwarder: Site | None) -> links.LinkChoice:
            pair = Pair(sites[rank], receiver, located.networked, gpu_is_shared, wants_patches, forwarder)
            return links.choose(pair, link, failed_links)

        forces_forwarding = forced and receiver.gpu and links.named(forced).is_forwarded
        forced_here = None if forces_forwarding else forced
        here = {rank: choose(rank, forced_here, None) for rank, site in enumerate(sites) if site.gpu == receiver.gpu}
        near = [rank for rank, choice in here.items() if choice.link.reads_in_place]
        forwarder = sites[near[0]] if near and receiver.gpu else None
        return _Choices([here.get(rank) or choose(rank, forced, forwarder) for rank in range(len(sites))], near)

    def _offer(self, choices: _Choices) -> m.Offer:
        trainer, options = self._trainer, self._options
        by_rank, near = choices
        offered = [by_rank[near[0]].link if choice.link.is_forwarded else choice.link for choice in by_rank]
        terms = m.Terms(
            regrid=options.regrid,
            power_of_two=trainer.recipe.power_of_two,
            delta=options.delta,
            staging_bytes=options.kept_staging_bytes,
            compute_dtype=trainer.recipe.compute_dtype,
        )
        info = m.TrainerInfo(self._circumstances.config, tuple(options.accept_config))
        return m.Offer(trainer.encoded, [link.name for link in offered], near, terms, info)

    def wiring(self, session: str, plans: Sequence[m.Planned]) -> Wiring:
        """Check the receivers' plans against each other, and sum them up for all trainer ranks."""
        catalog = self._trainer.catalog
        _require_whole_reads(catalog, plans)
        converted = summarize_ways(pair for plan in plans for pair in plan.converted.items())
        endpoints = [self._endpoint(index, plan) for index, plan in enumerate(plans)]
        unclaimed = set.intersection(*(set(plan.unclaimed) for plan in plans))
        left_out = [entry.spec.name for index, entry in enumerate(catalog.entries) if index in unclaimed]
        ties = {copy: original for plan in plans for copy, original in plan.claims.ties.items()}
        notes = [note for plan in plans for note in plan.notes]
        for choices, plan in zip(self._choices, plans, strict=True):
            notes += [note for rank in plan.inflows for note in choices.by_rank[rank].notes]
        return Wiring(
            session=session,
            endpoints=endpoints,
            converted=self._with_the_sources(converted, {*left_out, *self._trainer.left_out}),
            left_out=(*left_out, *self._trainer.left_out),
            notes=tuple(dict.fromkeys(notes)),
            ties={name: ties[name] for name in left_out if name in ties},
            unverified=tuple(dict.fromkeys(name for plan in plans for name in plan.unverified)),
            pool=pool_for(catalog, _pooled(plans)),
            replicated=replica_groups(catalog, set(left_out)),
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
        by_rank, near = self._choices[index]
        if max(plan.inflows, default=0) >= len(by_rank):
            raise PeerError("the receiver's plan names a rank that does not exist")
        used = {rank: by_rank[rank].link.name for rank in plan.inflows}
        far = [rank for rank in plan.inflows if by_rank[rank].link.is_forwarded]
        forwarder = Forwarder(near[0], by_rank[near[0]].link.name, far) if far else None
        address = self._circumstances.located.addresses[index]
        scope = self._trainer.sites[0].scope_of(address)
        welcome = self._welcomes[index]
        return Endpoint(address, scope, welcome.site, used, plan.inflows, plan.twins, forwarder, welcome.about)


def _pooled(plans: Sequence[m.Planned]) -> dict[str, Sharing]:
    """The tensors that are quantized with a shared scale for any of an engine's ranks."""
    pooled: dict[str, Sharing] = {}
    for plan in plans:
        for name, sharing in plan.pooled.items():
            if sharing.format.shared_plane is None or pooled.setdefault(name, sharing) != sharing:
                raise RefusedError(f"the engine's ranks disagree on the format of {name}, or on what it is fused with")
    return pooled


def _require_whole_reads(catalog: Catalog, plans: Sequence[m.Planned]) -> None:
    """Each element of a tensor that the engine takes is read by one of its ranks. A loader crops in silence."""
    if not any(plan.claims.partial for plan in plans):
        return
    unclaimed = [set(plan.unclaimed) for plan in plans]
    gaps_in = functools.cache(uncovered)  # most layers are cut alike
    problems = []
    for index, entry in enumerate(catalog.entries):
        spec = entry.spec
        readers = [plan for plan, left in zip(plans, unclaimed, strict=True) if index not in left]
        if not readers or any(spec.name not in plan.claims.partial for plan in readers):
            continue
        boxes = frozenset(box for plan in readers for box in plan.claims.partial[spec.name])
        if any(box.overlap(spec.box) != box for box in boxes):
            raise PeerError(f"the receiver's plan reads beyond {spec.name}")
        if gaps := gaps_in(boxes, spec.box):
            problems.append(_describe_crop(spec, boxes, gaps[0]))
    if problems:
        raise RefusedError(
            "the engine would crop the trainer's tensors:\n  " + some(problems, separator="\n  ") + "\n"
            "Start the engine from the trainer's config.json"
        )


def _describe_crop(spec: TensorSpec, boxes: frozenset[Box], gap: Box) -> str:
    rows = max((box.bottom for box in boxes), default=0)
    cols = max((box.right for box in boxes), default=0)
    return f"{spec.name} is {list(spec.shape)} in the trainer; the engine takes {[rows, cols]} and never reads {gap}"
