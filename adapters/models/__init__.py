"""What a `config.json` alone says: a model's tensors, their layouts under Megatron and vLLM, and its ignore list."""
