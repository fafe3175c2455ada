"""The handles on a vLLM engine. They run in the trainer, and never import vLLM."""
