"""Measuring each format on a model: what is quantized, the size, the errors, and the KL on a text."""

import contextlib
import importlib.util
import math
import os
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.checkpoint.origin import Origin, checkpoint_at
from fp8sync.adapters.compare.model import Formats, StreamedModel
from fp8sync.adapters.compare.results import Comparison, FormatCost
from fp8sync.adapters.compare.text import TEXT
from fp8sync.adapters.compare.weights import Weights
from fp8sync.adapters.models.choice import NAMES, UNQUANTIZED, Choice
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.fusion import holds_experts
from fp8sync.adapters.models.quantization import is_master, require_matches, served_layers
from fp8sync.adapters.models.spellings import ServedLayers
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BF16, TensorSpec
from fp8sync.bridge.heartbeat import patiently
from fp8sync.bridge.interfaces import Source
from fp8sync.bridge.options import Options
from fp8sync.bridge.sender.assembly import Assembly, assembled

MOST_TOKENS = 2048
_MOST_ADVISED = 5  # layers, and never more than a quarter of those that are quantized


class _Request(NamedTuple):
    choices: dict[str, Choice]
    ignore: Sequence[str]
    text: str
    tokenizer: Any
    device: torch.device
    power_of_two: bool
    progress: Callable[[int, int], None]


def compare_formats(
    model: str | os.PathLike[str] | Source,
    formats: Sequence[str] = NAMES,
    *,
    only: str | None = None,
    ignore: Sequence[str] = (),
    text: str = TEXT,
    tokenizer: Any = None,
    device: torch.device | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Comparison:
    """Measure what each of `formats` costs `model`, which is a folder, a hub id or a live source.

    `only` and `ignore` are as in `engine_settings`. The KL is taken on the first 2,048 tokens of `text`.
    `tokenizer` is one of transformers' or a folder, by default the model's own. `device` defaults to the GPU, if any.

    With a live source, call it on every rank. They write the weights in BF16 to a temporary folder in `scratch`,
    which all must see. The first rank measures, and all get the result.
    """
    if importlib.util.find_spec("accelerate") is None or importlib.util.find_spec("transformers") is None:
        raise InputError("comparing formats needs transformers and accelerate: install fp8sync's `transformers` extra")
    names = [formats] if isinstance(formats, str) else formats
    choices = {name: Choice.of(name, None if name == UNQUANTIZED else only) for name in names}
    ignored = [ignore] if isinstance(ignore, str) else ignore
    power_of_two = bool(getattr(model, "power_of_two", True))
    request = _Request(choices, ignored, text, tokenizer, _usable(device), power_of_two, progress)
    if isinstance(model, CheckpointSource):
        return _compare(model, request)
    if isinstance(model, Source):
        return _compare_live(model, request, scratch)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"{type(model).__name__} is no folder, hub id or source: wrap a model in ModuleSource")
    return _compare(checkpoint_at(model, Origin(None)), request)


def _usable(device: torch.device | str | None) -> torch.device:
    try:
        return torch.ones(1, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot compute on {device}: {str(error).splitlines()[0]}") from None


def _compare_live(source: Source, request: _Request, scratch: str | os.PathLike[str] | None) -> Comparison:
    def from_first_rank(work: Callable[[], Any], kind: type) -> Any:
        async def share(assembly: Assembly) -> Any:
            async def decide(_: list[Any]) -> Any:
                return patiently(work, assembly.pulse)

            return await assembly.team.agree("comparison", None, None, decide, kind)

        return assembled(source, Options(), share)

    with contextlib.ExitStack() as cleanups:
        temporary = from_first_rank(lambda: cleanups.enter_context(tempfile.TemporaryDirectory(dir=scratch)), str)
        folder = Path(temporary, "model")
        export_checkpoint(source, folder, format=UNQUANTIZED, tokenizer=request.tokenizer)
        return from_first_rank(lambda: _compare(CheckpointSource(folder), request), Comparison)


def _compare(source: CheckpointSource, request: _Request) -> Comparison:
    config = ModelConfig.read(source.folder)
    require_matches(request.ignore, source.specs)
    served, refused = {}, {}
    for name, choice in request.choices.items():
        try:
            served[name] = served_layers(source.specs, [*request.ignore, *config.ignored.entries], choice)
        except InputError as error:
            refused[name] = str(error)
    if not served:
        raise InputError(next(iter(refused.values()), "name at least one format"))
    quantizing = {name: _by_tensor(layers) for name, layers in served.items() if layers.formats}
    meter = _Meter(request.progress, passes=4 + 3 * len(quantizing) if quantizing else 1)
    weights = Weights(source, request.device, request.power_of_two)
    model = StreamedModel(source.folder, weights, meter.tick)
    tokens = _tokens_of(source.folder, request, config)
    exact = model.log_probabilities(tokens, {})
    if exact.isnan().any():
        raise InputError(f"the model in {source.folder} computes NaN, even unquantized")
    harms = model.harms(tokens, quantizing) if quantizing else {}

    def kl(formats: Formats) -> float:
        if not formats:
            return 0.0
        ratios = (exact - model.log_probabilities(tokens, formats)).nan_to_num_(0.0)  # of tokens that both rule out
        return float((exact.exp() * ratios).sum(-1).mean())

    def cost(name: str, layers: ServedLayers) -> FormatCost:
        formats = _by_tensor(layers)
        advised = _most_harmful(layers, harms.get(name, {}))
        rest = _by_tensor(layers, without=advised)
        own_kl = kl(formats)
        for unused, _ in formats.items() - weights.errors.keys():  # such as an MTP layer
            weights.read(unused, formats)
        return FormatCost(
            quantized_share=_values(source.specs, formats) / _values(source.specs, weights.specs),
            bytes=_bytes(source.specs, formats),
            kl=own_kl,
            layers={tensor: weights.errors[tensor, format] for tensor, format in formats.items()},
            ignore=[
                each if holds_experts(layers.groups[each]) else next(iter(layers.groups[each])) for each in advised
            ],
            bytes_with_ignore=_bytes(source.specs, rest),
            kl_with_ignore=kl(rest) if advised else own_kl,
        )

    costs = {name: cost(name, layers) for name, layers in served.items()}
    source.layout().require_unchanged()
    meter.tick(math.inf)
    return Comparison(costs, refused, len(tokens))


class _Meter:
    """Progress, from the passes over the weights that have been made. Their number is an estimate."""

    _STEPS = 1000

    def __init__(self, progress: Callable[[int, int], None], passes: int) -> None:
        self._progress, self._passes, self._done = progress, passes, 0.0
        progress(0, self._STEPS)

    def tick(self, passes: float) -> None:
        self._done += passes / self._passes
        done = self._STEPS if math.isinf(self._done) else min(math.ceil(self._done * self._STEPS), self._STEPS - 1)
        self._progress(done, self._STEPS)


def _by_tensor(layers: ServedLayers, without: Collection[str] = ()) -> Formats:
    kept = {name: format for name, format in layers.formats.items() if name not in without}
    return {spec.name: format for name, format in kept.items() for spec in layers.groups[name].values()}


def _most_harmful(layers: ServedLayers, harms: dict[str, float]) -> list[str]:
    """Fused layers count as one, since vLLM cannot quantize a part of one."""
    totals = {name: sum(harms.get(spec.name, 0.0) for spec in layers.groups[name].values()) for name in layers.formats}
    ranked = sorted((name for name in totals if totals[name] > 0), key=totals.__getitem__, reverse=True)
    return ranked[: min(_MOST_ADVISED, len(totals) // 4)]


def _values(specs: Sequence[TensorSpec], names: Collection[str]) -> int:
    return sum(math.prod(spec.shape) for spec in specs if spec.name in names)


def _bytes(specs: Sequence[TensorSpec], formats: Formats) -> int:
    plain = {spec.name: BF16 if spec.format.block or is_master(spec) else spec.format for spec in specs}
    return sum(TensorSpec(spec.name, spec.shape, formats.get(spec.name, plain[spec.name])).nbytes for spec in specs)


def _tokens_of(folder: Path, request: _Request, config: ModelConfig) -> torch.Tensor:
    from transformers import AutoTokenizer

    tokenizer = request.tokenizer or folder
    if isinstance(tokenizer, str | os.PathLike):
        where = Path(tokenizer)
        if not any(where.glob("tokenizer*")) and not any(where.glob("vocab*")):
            raise InputError(f"{where} has no tokenizer: give one with --tokenizer, or tokenizer=")
        try:
            tokenizer = AutoTokenizer.from_pretrained(where, trust_remote_code=False)
        except Exception as error:  # each kind of tokenizer raises its own
            raise InputError(f"cannot load the tokenizer in {where}: {' '.join(str(error).split())}") from error
    most = min(MOST_TOKENS, config.count("max_position_embeddings", "n_positions", default=MOST_TOKENS))
    tokens = tokenizer(text=request.text, truncation=True, max_length=most)["input_ids"]
    if not request.text.strip() or not tokens:
        raise InputError("the text is empty")
    if max(tokens) >= config.count("vocab_size", default=max(tokens) + 1):
        raise InputError(f"the tokenizer gives the token {max(tokens):,}, which the model does not have")
    return torch.tensor(tokens)
