"""Syncs each architecture that transformers and vLLM share, tiny, and holds the engine against vLLM's own loader.

    python -m tests.stack.zoo [MODEL_TYPE...] [--format F] [--cold] [--jobs N] [--markdown]

It prints a line for each, and exits with 1 if any is wrong. It needs the environment that tests/stack/run sets up.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.vllm import VllmLLM, engine_settings
from fp8sync.bridge import Bridge, InputError, SyncError
from fp8sync.cli.main import main as fp8sync_command
from tests.support import oracle
from tests.support.stack import architectures, cpu_vllm, decoding, engines, gpu_only, processes
from tests.support.stack.inspection import all_bits

IN_PLACE = "in place"
SLOW = "post-processed"
REFUSED = "refused"
WRONG = "WRONG"
SKIPPED = "skipped"

VISION_LANGUAGE = [
    "gemma3",
    "gemma4",
    "glm5_next",
    "inkling_mm_model",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
]
# Attention's own scales come from no BF16 checkpoint.
KV_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")
_SECONDS = 300
_HELD = "held.json"  # by the engine after the sync
# Some hybrid models have no prefix cache on a CPU, and some need larger pages than the other tests' models.
_ENGINE_OPTIONS = {"enable_prefix_caching": False, "kv_cache_memory_bytes": 1 << 27}
_ENGINE_OPTIONS |= {"tokenizer_mode": "hf"}  # some models' own modes need a tokenizer


class Verdict(NamedTuple):
    outcome: str
    why: str = ""

    def __str__(self):
        why = " ".join(self.why.split())
        return f"{self.outcome}: {why}" if why else self.outcome


def model_types():
    """Those whose causal language model vLLM serves, and some vision-language models."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm.model_executor.models import registry

    served = registry._TEXT_GENERATION_MODELS | registry._TRANSFORMERS_SUPPORTED_MODELS
    shared = {model_type for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name in served}
    return sorted(shared.union(VISION_LANGUAGE))


def judge(model_type, source="module", engine=None, quiet=False, format=None, cold=False, **changes):
    """The verdict on one architecture, reached in processes of its own.

    `source` is "module" or "checkpoint". `engine` holds more keywords for `LLM`; `changes` go to the model's config.
    `format` names one besides blockwise FP8. With `cold`, all that the engine holds must also equal what it holds
    after loading an export, which shows stale copies of weights.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        reference = Path(scratch, "reference.pt")
        if failure := apart(quiet, _prepare, folder, reference, model_type, changes):
            return Verdict(SKIPPED, failure.why)
        verdict = apart(quiet, _sync, folder, reference, source, engine or {}, format)
        if verdict.outcome == SKIPPED and apart(quiet, _starts_plainly, folder, engine or {}) is True:
            return Verdict(REFUSED, f"with fp8sync's settings, {verdict.why}")
        if cold and verdict.outcome in (IN_PLACE, SLOW):
            return apart(quiet, _against_an_export, folder, engine or {}, format) or verdict
        return verdict


def apart(quiet, step, *arguments):
    """`step(*arguments)` in a new process. An error that nobody foresaw counts as wrong."""
    try:
        return processes.Ranks(1, _run_step, quiet, step, arguments).results(_SECONDS)[0]
    except EOFError:
        return Verdict(WRONG, "the process died")
    except AssertionError as error:
        if not quiet:
            print(error)
        return Verdict(WRONG, str(error).strip().splitlines()[-1])


def _run_step(quiet, step, arguments):
    if quiet:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)
        os.dup2(nowhere, 2)
    os.environ["HF_HUB_OFFLINE"] = "1"
    torch.use_deterministic_algorithms(True, warn_only=True)  # it fills uninitialized memory
    if importlib.util.find_spec("sglang") is None:
        allow_on_cpu()
    return step(*arguments)


def allow_on_cpu():
    """Lets this process build, though not run, an engine of any architecture."""
    cpu_vllm.skip_forward_passes()
    gpu_only.install()


def _prepare(folder, reference, model_type, changes):
    try:
        architectures.write(folder, model_type, **changes)
    except Exception as error:
        return Verdict(SKIPPED, f"transformers does not build it: {brief(error)}")
    try:
        torch.save(load_reference(folder), reference)
    except Exception as error:
        return Verdict(SKIPPED, f"vLLM does not load it: {brief(error)}")
    return None


def _overrides(folder, format):
    overrides = engine_settings(folder, format)["hf_overrides"]
    if not format:
        status, output, complaint = run_config(folder)
        assert not status and json.loads(output) == overrides["quantization_config"], complaint
    return overrides


def _sync(folder, reference, source, options, format):
    try:
        overrides = _overrides(folder, format)
    except InputError as error:
        return Verdict(REFUSED, f"by fp8sync config: {error}")
    # An engine that runs on transformers' own classes changes how they are built, so the trainer comes first.
    model = architectures.load(folder) if source == "module" else None
    try:
        engine = start_engine(folder, {}, all_formats=bool(format), **{"hf_overrides": overrides} | options)
    except Exception as error:
        return Verdict(SKIPPED, f"the engine does not start: {brief(error)}")
    try:
        weights = CheckpointSource(folder) if model is None else ModuleSource(model)
        with Bridge(weights, [VllmLLM(engine.llm)]) as bridge:
            report = bridge.sync()
    except SyncError as error:
        return Verdict(REFUSED, str(error))
    compare = decoded_differences if format else differences
    if wrong := compare(model_of(engine), torch.load(reference)):
        return Verdict(WRONG, f"{len(wrong)} tensors, such as {wrong[0]}")
    folder.with_name(_HELD).write_text(json.dumps(all_bits(model_of(engine))))
    is_slow = any("post-processing" in note for note in report.engines[0].notes)
    return Verdict(SLOW if is_slow else IN_PLACE)


def _against_an_export(folder, options, format):
    export = folder.with_name("export")
    try:
        export_checkpoint(CheckpointSource(folder), export, format=format or "fp8-block")
    except InputError as error:
        return Verdict(REFUSED, f"its export: {error}")
    cold = all_bits(model_of(start_engine(export, None, all_formats=bool(format), **options)))
    synced = json.loads(folder.with_name(_HELD).read_text())
    if stale := sorted(name for name in cold | synced if cold.get(name) != synced.get(name)):
        return Verdict(WRONG, f"{len(stale)} tensors differ from a cold load's, such as {stale[0]}")
    return None


def _starts_plainly(folder, options):
    """Whether vLLM starts on the checkpoint with no fp8sync."""
    with contextlib.suppress(Exception):
        start_engine(folder, None, **options)
        return True
    return False


def brief(error):
    """The error in one line. Its traceback goes to the error output."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"


def run_config(folder):
    """The exit status, output and error output of `fp8sync config`."""
    output = io.StringIO()
    complaint = io.StringIO()
    status = 0
    with mock.patch("sys.argv", ["fp8sync", "config", str(folder)]):
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(complaint):
            try:
                fp8sync_command()
            except SystemExit as stop:
                status = stop.code
    return status, output.getvalue(), complaint.getvalue()


def start_engine(folder, quantization, **changes):
    """An engine in this process, on dummy weights. Call `allow_on_cpu` first."""
    _register(folder)
    return engines.InProcess(folder, quantization, **_ENGINE_OPTIONS | changes)


def model_of(engine):
    return engine.llm.llm_engine.model_executor.driver_worker.get_model()


def _register(folder):
    """Spares vLLM the slow subprocess in which it would inspect the model's class."""
    from vllm import ModelRegistry

    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    load = (
        gpu_only.deepseek_v4_for_nvidia
        if name == "DeepseekV4ForCausalLM"
        else ModelRegistry.models[name].load_model_cls
    )
    ModelRegistry.register_model(name, load())


def load_reference(folder):
    """The parameters and persistent buffers that vLLM's loader makes of a BF16 checkpoint, before any repacking."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor import model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    _register(folder)
    options = engines.settings(worker_extension_cls=None, **_ENGINE_OPTIONS)
    if "laguna" in Path(folder, "config.json").read_text():  # else vLLM rejects its own load, which drops a bias
        options["model_loader_extra_config"] = {"enable_weights_track": False}
    config = EngineArgs(str(folder), **options).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        distributed.init_distributed_environment(1, 0, os.environ["RENDEZVOUS"], 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        model = model_loader.utils.initialize_model(vllm_config=config)
        model_loader.get_model_loader(config.load_config).load_weights(model, config.model_config)
    return _weights(model)


def _weights(model):
    """The parameters and persistent buffers."""
    tensors = model.state_dict()
    return {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2].lstrip("_") not in KV_SCALES}


def differences(model, reference):
    """The names of the tensors in `reference` that `model` does not hold: exactly, or as the oracle quantizes them."""
    served = _weights(model)
    wrong = []
    for name, expected in reference.items():
        if name not in served:
            same = False
        elif served[name].dtype == oracle.E4M3:
            same = _is_quantized(expected, served[name], served.get(name + "_scale_inv", served.get(name + "_scale")))
        else:  # an FP8 engine may keep a tensor in a wider type
            same = torch.equal(served[name].double(), expected.double())
        if not same:
            wrong.append(name)
    return wrong


def decoded_differences(model, reference):
    """As `differences`, for the other formats: quantized weights must decode to nearly those in `reference`."""
    wrong = []
    for name, expected in reference.items():
        owner, _, key = name.rpartition(".")
        if not decoding.is_close(model.get_submodule(owner), key, expected):
            wrong.append(name)
    return wrong


def _is_quantized(expected, data, scales):
    """Whether `data` and `scales` are the oracle's for `expected`, which is a matrix or a stack of them."""
    if data.shape != expected.shape:
        return False
    if expected.dim() > 2:
        return all(map(_is_quantized, expected, data, scales))
    due_data, due_scales = oracle.quantize(expected)
    return oracle.same_bits(data, due_data) and oracle.same_bits(scales, due_scales)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--jobs", type=int, default=1, help="how many architectures to take at a time")
    parser.add_argument("--markdown", action="store_true", help="print a table")
    parser.add_argument("--source", choices=["module", "checkpoint"], default="module")
    parser.add_argument("--format", help="one besides blockwise FP8")
    parser.add_argument("--cold", action="store_true", help="also compare with a cold load of an export")
    parser.add_argument("--verbose", action="store_true", help="show the libraries' output, and whole reasons")
    arguments = parser.parse_args()

    import tests.support.stack.preload  # noqa: F401

    # This process has done nothing but import, so the others can fork from it.
    forking = multiprocessing.get_context("fork")
    processes.context = lambda environment=None: forking
    chosen = arguments.model_types or model_types()
    choices = {name: getattr(arguments, name) for name in ("source", "format", "cold")}
    judge_one = functools.partial(judge, quiet=not arguments.verbose, **choices)
    counts = Counter()
    if arguments.markdown:
        print("| Model type | Result |\n|---|---|", flush=True)
    with ProcessPoolExecutor(arguments.jobs, forking) as pool:
        for model_type, verdict in zip(chosen, pool.map(judge_one, chosen), strict=True):
            counts[verdict.outcome] += 1
            said = str(verdict) if arguments.verbose else str(verdict)[:300]
            if arguments.markdown:
                print(f"| `{model_type}` | {said.replace('|', '/')} |", flush=True)
            else:
                print(f"{model_type:20} {said}", flush=True)
    print("\n" + ", ".join(f"{counts[outcome]} {outcome}" for outcome in (IN_PLACE, SLOW, REFUSED, WRONG, SKIPPED)))
    sys.exit(1 if counts[WRONG] else 0)


if __name__ == "__main__":
    main()
