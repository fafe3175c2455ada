"""What runs in vLLM's workers: the plug-in, and the model as a sink."""
