"""A trainer and two vLLM engines as Ray actors. The trainer has BF16 weights, which fp8sync quantizes as it sends.

python examples/ray_actors.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys
from typing import Any

import ray
import torch

from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.vllm import VllmActor
from fp8sync.bridge import Bridge, SyncReport

PROMPT = [5, 6, 7, 8]


class Trainer:
    def __init__(self, model: str) -> None:
        from transformers import AutoModelForCausalLM

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(self.device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 2e-3)
        self.source = ModuleSource(self.model)

    def quantization_config(self) -> dict[str, Any]:
        return quantization_config(self.source)

    def connect(self, engines: list[Any]) -> None:
        self.bridge = Bridge(self.source, [VllmActor(engine) for engine in engines], timeout=600)
        self.bridge.sync()  # an engine needs weights before its first rollout

    def step(self) -> SyncReport:
        """Teaches the model that 42 follows the prompt."""
        logits = self.model(torch.tensor([PROMPT], device=self.device)).logits[0, -1]
        self.optimizer.zero_grad()
        (-logits.log_softmax(0)[42]).backward()
        self.optimizer.step()
        return self.bridge.sync()


class Engine:
    """`VllmActor` needs the first two methods, which `vllm.LLM` has too."""

    def __init__(self, model: str, quantization: dict[str, Any]) -> None:
        from vllm import LLM

        self.llm = LLM(
            model,
            load_format="dummy",
            hf_overrides={"quantization_config": quantization},
            weight_transfer_config={"backend": "fp8sync"},
            gpu_memory_utilization=0.2,
        )

    def collective_rpc(self, method: str, kwargs: dict[str, Any]) -> None:
        self.llm.collective_rpc(method, kwargs=kwargs)

    def reset_prefix_cache(self) -> bool:
        return self.llm.reset_prefix_cache()

    def next_token(self) -> int:
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        return self.llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)[0].outputs[0].token_ids[0]


def run(model: str, engine_class: type = Engine, steps: int = 5) -> list[int]:
    resources = {"num_cpus": 0, "num_gpus": 0.3 if torch.cuda.is_available() else 0}
    trainer = ray.remote(**resources)(Trainer).remote(model)
    quantization = trainer.quantization_config.remote()
    engines = [ray.remote(**resources)(engine_class).remote(model, quantization) for _ in range(2)]
    ray.get(trainer.connect.remote(engines))
    for _ in range(steps):
        report = ray.get(trainer.step.remote())
        tokens = ray.get([engine.next_token.remote() for engine in engines])
        print(report, "; the engines answer", tokens)
    return tokens


if __name__ == "__main__":
    run(sys.argv[1])
