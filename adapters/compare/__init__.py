"""What each format costs a model, before any engine runs it. It needs transformers."""

from fp8sync.adapters.compare.comparing import compare_formats
from fp8sync.adapters.compare.results import Comparison, FormatCost

__all__ = ["Comparison", "FormatCost", "compare_formats"]
