"""Megatron-Core models with Transformer Engine parameters, named through Megatron-Bridge."""

from fp8sync.adapters.megatron.loading import load_hf_weights
from fp8sync.adapters.megatron.source import ExportTask, MegatronSource

__all__ = ["ExportTask", "MegatronSource", "load_hf_weights"]
