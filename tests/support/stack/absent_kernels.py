"""Importing this makes the modules of compiled kernels that SGLang imports even on a CPU. Calling a kernel raises."""

import importlib.abc
import importlib.machinery
import sys
from unittest import mock


class _Kernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "sgl_kernel" or name == "vllm._custom_ops":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if name == "vllm" and not importlib.machinery.PathFinder.find_spec(name):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None

    def exec_module(self, module):
        def kernel(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.Mock(side_effect=NotImplementedError(f"{name} needs a GPU"))

        module.__getattr__ = kernel


sys.meta_path.insert(0, _Kernels())
