"""Syncs each architecture that transformers and SGLang share, tiny, and holds the model against SGLang's own load.

    python -m tests.stack.sglang_zoo [MODEL_TYPE...] [--jobs N]

In BF16, every tensor that the model holds must equal the cold load's. In blockwise FP8, each parameter must equal
the oracle's quantization of it. No server starts, since most attention back ends need a GPU.
"""

import argparse
import functools
import inspect
import json
import multiprocessing
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from fp8sync import Bridge, InputError, ModuleSource, Receiver, Remote, SyncError
from fp8sync.adapters.sglang import engine_settings
from tests.stack import zoo
from tests.stack.zoo import IN_PLACE, REFUSED, SKIPPED, WRONG, Verdict
from tests.support import oracle
from tests.support.commands import free_port
from tests.support.stack import architectures, processes, sglang_engines

# What SGLang reads from published configs, and transformers' defaults lack.
_ADDITIONS = dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"), sglang_engines.FOR_MLA)
_ADDITIONS |= dict.fromkeys(("gemma", "gemma2"), {"hidden_act": "gelu_pytorch_tanh"})  # noqa: RUF024
_ADDITIONS |= {name: {"num_key_value_heads": 4} for name in ("olmo", "olmoe", "phi")}
_ADDITIONS |= {
    f"qwen3_{name}": {"full_attention_interval": 2} for name in ("5", "5_moe", "5_text", "5_moe_text", "next")
}
for name in "qwen3_5", "qwen3_5_moe":
    _ADDITIONS[name] |= {"vision_config": {"deepstack_visual_indexes": [], "intermediate_size": 256}}
for name in "qwen3_vl", "qwen3_vl_moe":  # on a CPU, SGLang pads a narrower tower
    _ADDITIONS[name] = {"vision_config": {"deepstack_visual_indexes": [0], "intermediate_size": 256}}
_ADDITIONS |= {"gpt_oss": {"swiglu_limit": 7.0}, "minimax_m2": {"use_qk_norm": True, "qk_norm_type": "per_layer"}}
_NO_ATTENTION = {
    "attention_backend": "triton",
    "disable_cuda_graph": True,
    "disable_radix_cache": True,
}  # no attention is built
_FUSED_ONLY_IN_BF16 = {"kimi_linear"}  # with any quantization_config, SGLang builds other layers
_EVERY_LAYER = ["layers", "lm_head", "gate_proj", "up_proj", "down_proj"]  # shared experts have no other name
_ALL_IGNORED = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": _EVERY_LAYER}
_FP8_IN_NAME_ONLY = {"json_model_override_args": json.dumps({"quantization_config": _ALL_IGNORED})}
_SCHEDULERS = []  # each holds the scope in which its model's settings apply


def model_types():
    from sglang.srt.models.registry import ModelRegistry
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    known = [each for each in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *zoo.VISION_LANGUAGE) if each in CONFIG_MAPPING]
    return sorted({each for each in known if architectures.class_name(each) in ModelRegistry.models})


def _build(folder, **settings):
    """The model of a scheduler with these settings, through SGLang's own start as far as its loader."""
    from sglang.srt.managers import scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import PortArgs, ServerArgs

    class Loaded(BaseException):
        """Ends the start."""

    def load_and_stop(runner, *arguments, **keywords):
        load_model(runner, *arguments, **keywords)
        raise Loaded(runner.model)

    def build_or_stop(*arguments, **keywords):
        _SCHEDULERS.append(arguments[0])
        try:
            build(*arguments, **keywords)
        except Exception as error:  # SGLang would signal this process's parent
            raise Loaded(error) from error

    torch.cuda.get_device_capability = lambda *_: (9, 0)
    load_model, ModelRunner.load_model = ModelRunner.load_model, load_and_stop
    build, scheduler.Scheduler.__init__ = scheduler.Scheduler.__init__, build_or_stop
    scheduler.kill_itself_when_parent_died = lambda: None
    arguments = ServerArgs(
        model_path=str(folder), **sglang_engines.settings(port=free_port(), **settings) | _NO_ATTENTION
    )
    getattr(arguments, "resolve_once", lambda: None)()
    ranks = {"gpu_id": 0, "dp_rank": None, "pipe_writer": None}
    names = list(inspect.signature(scheduler.run_scheduler_process).parameters.values())[2:]
    ranks = {each.name: ranks.get(each.name, 0) for each in names if each.default is each.empty}
    try:
        scheduler.run_scheduler_process(arguments, PortArgs.init_new(arguments), **ranks)
    except Loaded as stop:
        if isinstance(stop.args[0], Exception):
            raise stop.args[0] from None
        return stop.args[0]
    raise RuntimeError("SGLang loaded no model")


def _tensors(model):
    """All that its modules hold, but for attention's own scales."""
    stores = [(name, vars(each) | each._parameters | each._buffers) for name, each in model.named_modules()]
    held = {f"{name}.{key}": value for name, store in stores for key, value in store.items() if torch.is_tensor(value)}
    return {name: tensor.data for name, tensor in held.items() if not name.endswith((".k_scale", ".v_scale"))}


def _prepare(folder, model_type):
    try:
        architectures.write(folder, model_type, **_ADDITIONS.get(model_type, {}))
    except Exception as error:
        return Verdict(SKIPPED, f"transformers does not build it: {zoo.brief(error)}")
    return _save_reference(folder, {})


def _save_reference(folder, settings):
    try:
        model = _build(folder, **settings)
    except Exception as error:
        return Verdict(SKIPPED, f"SGLang does not load it: {zoo.brief(error)}")
    weights = {name: each.data for name, each in model.named_parameters() if not name.endswith(zoo.KV_SCALES)}
    torch.save((_tensors(model), weights), folder / "reference.pt")
    return None


def _sync(folder, format):
    trainer = architectures.load(folder)
    try:
        model = _build(folder, **engine_settings(folder, format))
    except InputError as error:
        return Verdict(REFUSED, f"by fp8sync config: {error}")
    except Exception as error:
        return Verdict(REFUSED, f"SGLang does not start in {format}: {zoo.brief(error)}")
    from fp8sync.adapters.sglang import loading, sink

    try:
        with Receiver(sink.sink_for(loading.loaded, 0)) as receiver:
            with Bridge(ModuleSource(trainer), [Remote(receiver.address)]) as bridge:
                bridge.sync()
                bridge.sync()  # what a loader changes in place must not be changed twice
    except SyncError as error:
        return Verdict(REFUSED, f"in {format}: {error}")
    everything, weights = torch.load(folder / "reference.pt")
    if format == "bf16":
        served = _tensors(model)
        wrong = [
            name for name, due in everything.items() if name not in served or not oracle.same_bits(served[name], due)
        ]
    else:
        wrong = zoo.differences(model, weights)
    return Verdict(WRONG, f"in {format}: {len(wrong)} tensors, such as {wrong[0]}") if wrong else None


def judge(model_type, quiet=False):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        unfused = [(_save_reference, folder, _FP8_IN_NAME_ONLY)] if model_type in _FUSED_ONLY_IN_BF16 else []
        steps = (_prepare, folder, model_type), (_sync, folder, "bf16"), *unfused, (_sync, folder, "fp8-block")
        return next(filter(None, (zoo.apart(quiet, *step) for step in steps)), Verdict(IN_PLACE))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--jobs", type=int, default=1, help="how many architectures to take at a time")
    parser.add_argument("--verbose", action="store_true", help="show the libraries' output")
    arguments = parser.parse_args()
    import tests.support.stack.cpu_sglang  # noqa: F401

    forking = multiprocessing.get_context("fork")
    processes.context = lambda environment=None: forking
    chosen = arguments.model_types or model_types()
    from transformers import AutoModelForCausalLM, AutoProcessor, modeling_utils  # noqa: F401  once, for all forks

    counts = Counter()
    with ProcessPoolExecutor(arguments.jobs, forking) as pool:
        verdicts = pool.map(functools.partial(judge, quiet=not arguments.verbose), chosen)
        for model_type, verdict in zip(chosen, verdicts, strict=True):
            counts[verdict.outcome] += 1
            print(f"{model_type:20} {str(verdict)[:300]}", flush=True)
    print("\n" + ", ".join(f"{counts[outcome]} {outcome}" for outcome in (IN_PLACE, REFUSED, WRONG, SKIPPED)))
    sys.exit(1 if counts[WRONG] else 0)


if __name__ == "__main__":
    main()
