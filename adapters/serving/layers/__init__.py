"""The layers whose kernels may rearrange their weights: what the loaders fill, and how the kernels get it."""
