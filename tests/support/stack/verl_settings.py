"""Checks the settings that verl's servers give vLLM, with no server: python -m tests.support.stack.verl_settings FOLDER

FOLDER has tiny models as `bf16`, `fp8` and `moe`. tests/stack/test_verl.py sets up the environment.
"""

import sys
from pathlib import Path

from verl.utils.config import omega_conf_to_dataclass

from fp8sync.adapters.verl.vllm_server import Fp8SyncServer
from tests.support.snippets import commands
from tests.support.stack.verl_run import configure


def settings(folder, *overrides, as_typed=()):
    config = configure(folder, overrides, as_typed)
    server = object.__new__(Fp8SyncServer)
    server.config, server.model_config = map(omega_conf_to_dataclass, (config.rollout, config.model))
    keywords = {}
    server._preprocess_engine_kwargs(keywords)
    return keywords


def unquantized(folder, *overrides):
    """Which of attention and the MLP stay unquantized."""
    ignored = settings(folder, *overrides)["hf_overrides"]["quantization_config"]["ignored_layers"]
    return [part for part in ("self_attn.o_proj", "mlp.down_proj") if f"model.layers.1.{part}" in ignored]


if __name__ == "__main__":
    bf16, fp8 = Path(sys.argv[1], "bf16"), Path(sys.argv[1], "fp8")
    assert settings(bf16)["load_format"] == "dummy"
    assert settings(bf16, "rollout.load_format=auto")["load_format"] == "auto"
    assert unquantized(fp8) == unquantized(bf16, "model.lora_rank=4") == []
    for lora in ("model.lora_rank=4", "model.lora.rank=4"):
        assert unquantized(fp8, lora) == ["self_attn.o_proj", "mlp.down_proj"]
    assert unquantized(fp8, "model.lora_rank=4", "model.target_modules=[q_proj,o_proj]") == ["self_attn.o_proj"]
    assert unquantized(fp8, "model.lora.rank=4", "model.lora.target_modules=[linear_proj]") == ["self_attn.o_proj"]
    from_the_manual = settings(Path(sys.argv[1], "moe"), as_typed=[word for (word,) in commands("docs/verl.md", {})])
    assert from_the_manual["hf_overrides"]["quantization_config"]["format"] == "nvfp4-pack-quantized"
