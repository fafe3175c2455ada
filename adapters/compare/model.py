"""A transformers model that reads each weight from the checkpoint as it uses it, so that it need not fit in memory."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import register_parametrization

from fp8sync.adapters.compare.weights import Weights
from fp8sync.adapters.module.moves import RectangleMove
from fp8sync.adapters.module.saving import describe, saved_keys
from fp8sync.adapters.module.state import read_state
from fp8sync.bridge.errors import InputError, some
from fp8sync.bridge.formats import Box, Format, matrix

Formats = Mapping[str, Format]  # of the quantized tensors, by their names in the checkpoint
_KEPT = 3  # weights stay in memory, since a layer of experts asks for its two or three once for each expert


class _Reading(Module):
    """Stands in for a parameter."""

    def __init__(self, read: Callable[[], torch.Tensor]) -> None:
        super().__init__()
        self._read = read

    def forward(self, _: torch.Tensor) -> torch.Tensor:
        return self._read()


class _WeightView(NamedTuple):
    """What autograd keeps for the backward pass in place of a weight."""

    name: str
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class StreamedModel:
    """The model of `folder`, computed in FP32. `tick` is called with the share of the weights that each read is."""

    def __init__(self, folder: Path, weights: Weights, tick: Callable[[float], None]) -> None:
        self._model = _empty_model(folder)
        self._weights = weights
        self._tick = tick
        self._formats: Formats = {}
        state = read_state(self._model)
        own = {name: state[key] for name, key in saved_keys(self._model, state).items()}
        saved = describe(self._model, own)
        if saved.operands:
            raise InputError(f"transformers computes {some(saved.operands)} on loading, which cannot be done by layers")
        stored = {name: spec.shape for name, spec in weights.specs.items()}
        self._folder = folder
        self._lacking = [spec.name for spec in saved.specs if stored.get(spec.name) != spec.shape]  # a tower's may be
        self._shapes = {name: tuple(tensor.shape) for name, tensor in own.items()}
        self._size = sum(tensor.shape.numel() for tensor in own.values())
        self._moves: dict[str, list[tuple[str, RectangleMove]]] = defaultdict(list)
        for saved_name, moves in saved.moves.items():
            for move in moves:
                self._moves[move.source].append((saved_name, move))
        self._read = functools.lru_cache(_KEPT)(self._assemble)
        self._saved_in: dict[Module, list[str]] = defaultdict(list)  # the checkpoint's tensors, by their user
        self._read_on_use({id(tensor): name for name, tensor in own.items()})

    def _read_on_use(self, names: Mapping[int, str]) -> None:
        device = self._weights.device
        for module in list(self._model.modules()):
            for key, buffer in list(module.named_buffers(recurse=False)):
                value = self._assemble(names[id(buffer)]).to(buffer.dtype) if id(buffer) in names else buffer
                setattr(module, key, value.to(device))
            for key, parameter in list(module.named_parameters(recurse=False)):
                name = names[id(parameter)]
                self._saved_in[module] += [saved for saved, _ in self._moves[name]]
                setattr(module, key, torch.nn.Parameter(torch.empty(0, device=device), requires_grad=False))
                register_parametrization(module, key, _Reading(functools.partial(self._read, name)), unsafe=True)

    def _assemble(self, name: str) -> torch.Tensor:
        """One of the model's own tensors, from the rectangles that it is saved in."""
        if any(saved_name in self._lacking for saved_name, _ in self._moves[name]):
            raise InputError(f"{self._folder} lacks {some(self._lacking)}, in the shape that its config.json gives")
        whole = matrix(self._shapes[name])
        values = torch.empty(whole.rows, whole.cols, device=self._weights.device)
        read = functools.lru_cache(1)(functools.partial(self._weights.read, formats=self._formats))
        for saved_name, move in self._moves[name]:
            part = _within(read(saved_name), move.landing(move.box))
            _within(values, move.box).copy_(part.T if move.transposed else part)
        values.weight_name = name  # type: ignore[attr-defined]
        self._tick(values.numel() / self._size)
        return values.view(self._shapes[name])

    def _use(self, formats: Formats) -> None:
        self._formats = formats
        self._read.cache_clear()

    def _forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._model(input_ids=tokens[None].to(self._weights.device), use_cache=False).logits[0].log_softmax(-1)

    @torch.no_grad()
    def log_probabilities(self, tokens: torch.Tensor, formats: Formats) -> torch.Tensor:
        """Of each possible next token, after each of `tokens`."""
        self._use(formats)
        return self._forward(tokens)

    @torch.enable_grad()
    def harms(self, tokens: torch.Tensor, choices: Mapping[str, Formats]) -> dict[str, dict[str, float]]:
        """For each choice of formats, an estimate of each quantized tensor's part in the KL, from one backward pass.

        The KL of a small change is half the mean square of what it does to the log-probability of the model's own
        samples. For a layer, that is the change in its output times the gradient there.
        """
        harms: dict[str, dict[str, float]] = {choice: {} for choice in choices}

        @torch.no_grad()
        def weigh(module: Module, call: Callable[[], Any], gradient: torch.Tensor) -> None:
            exact = _first(call())
            for choice, formats in choices.items():
                if names := {name for name in self._saved_in[module] if name in formats}:
                    self._use(formats)
                    harm = float(((_first(call()) - exact) * gradient).sum(-1).square().sum()) / (2 * len(tokens))
                    for name in names:
                        harms[choice][name] = harms[choice].get(name, 0.0) + harm / len(names)
            self._use({})

        def watch(module: Module, arguments: Any, keywords: Any, output: Any) -> None:
            if _first(output).requires_grad:
                call = functools.partial(module.forward, *arguments, **keywords)
                _first(output).register_hook(functools.partial(weigh, module, call))

        quantized = {name for formats in choices.values() for name in formats}
        watched = [module for module, names in self._saved_in.items() if not quantized.isdisjoint(names)]
        hooks = [module.register_forward_hook(watch, with_kwargs=True) for module in watched]
        embedding = self._model.get_input_embeddings()
        hooks.append(embedding.register_forward_hook(lambda *call: call[-1].requires_grad_().clone()))
        self._use({})
        try:
            with torch.autograd.graph.saved_tensors_hooks(_without_weights, self._with_weights):
                log_probabilities = self._forward(tokens)
            generator = torch.Generator(log_probabilities.device).manual_seed(0)
            samples = torch.multinomial(log_probabilities.detach().exp(), 1, generator=generator)
            log_probabilities.gather(1, samples).sum().backward()
        finally:
            for hook in hooks:
                hook.remove()
        return harms

    def _with_weights(self, kept: torch.Tensor | _WeightView) -> torch.Tensor:
        if isinstance(kept, _WeightView):
            return self._read(kept.name).as_strided(kept.size, kept.stride, kept.offset)
        return kept


def _without_weights(tensor: torch.Tensor) -> torch.Tensor | _WeightView:
    name = getattr(tensor._base, "weight_name", None)
    if name is None:
        return tensor.detach()
    return _WeightView(name, tensor.size(), tensor.stride(), int(tensor.storage_offset()))


def _within(values: torch.Tensor, box: Box) -> torch.Tensor:
    return values[box.top : box.bottom, box.left : box.right]


def _first(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, tuple) else output


def _empty_model(folder: Path) -> Any:
    """Its parameters are on the meta device. Its buffers, such as rope's frequencies, are real."""
    from accelerate import init_empty_weights
    from transformers import (
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        AutoConfig,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
    )

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        has_tower = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        with init_empty_weights(include_buffers=False):
            model = (AutoModelForImageTextToText if has_tower else AutoModelForCausalLM).from_config(
                config, dtype=torch.float32, experts_implementation="eager", trust_remote_code=False
            )
    except Exception as error:  # each architecture raises its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"transformers cannot build a language model from {folder}: {reason}") from error
    model.tie_weights()
    return model.eval()
