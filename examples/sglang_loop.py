"""A training loop whose rollouts come from SGLang, in the trainer's own process and on its GPU.

pip install '.[sglang]' && python examples/sglang_loop.py Qwen/Qwen3-0.6B
"""

import sys
from typing import Any

import torch

from fp8sync import Bridge, ModuleSource, SglangEngine
from fp8sync.adapters.sglang import engine_settings

PROMPT = [10, 11, 12, 13]


def train(name: str, steps: int = 3, **settings: Any) -> list[dict[str, Any]]:
    """Teach the model its own answers. Returns what SGLang said of each. `settings` go to SGLang."""
    import sglang
    from transformers import AutoModelForCausalLM

    settings = {"mem_fraction_static": 0.3, **settings, **engine_settings(name)}
    engine = sglang.Engine(model_path=name, **settings)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(settings.get("device", "cuda"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    answers = []
    with Bridge(ModuleSource(model), [SglangEngine(engine)]) as bridge:
        for step in range(steps):
            print(bridge.sync(step=step))
            answer = engine.generate(input_ids=PROMPT, sampling_params={"max_new_tokens": 8})
            tokens = torch.tensor([PROMPT + answer["output_ids"]], device=model.device)
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            answers.append(answer["meta_info"])
    return answers


if __name__ == "__main__":
    train(sys.argv[1])
