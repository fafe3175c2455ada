"""Hugging Face checkpoint folders, as a source and as a sink."""

from fp8sync.adapters.checkpoint.export import export_checkpoint
from fp8sync.adapters.checkpoint.reader import CheckpointSource
from fp8sync.adapters.checkpoint.store import CheckpointSink

__all__ = ["CheckpointSink", "CheckpointSource", "export_checkpoint"]
