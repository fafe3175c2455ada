"""The layers in formats besides blockwise FP8: what their loaders fill, and how their kernels get it."""
