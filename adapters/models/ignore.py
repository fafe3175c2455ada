"""Lists of modules, as configs and users write them."""

import fnmatch
import re
from collections.abc import Iterable

from fp8sync.adapters.models.fusion import FUSED_INTO
from fp8sync.bridge.errors import InputError


def is_pattern(entry: str) -> bool:
    return entry.startswith("re:") or _is_glob(entry)


def _is_glob(entry: str) -> bool:
    return ("*" in entry or "[" in entry) and not entry.startswith("re:")


class IgnoreList:
    """A set of modules. An entry is a module, its parent, its last parts, a glob, or `re:` and a regex."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self.entries = list(entries)
        self._plain = {entry.removesuffix(".weight").rstrip(".") for entry in self.entries}
        self._last_parts = {entry.rpartition(".")[2] for entry in self._plain}
        patterns = [entry.removeprefix("re:") for entry in self.entries if entry.startswith("re:")]
        patterns += [fnmatch.translate(entry) for entry in self.entries if _is_glob(entry)]
        try:
            self._patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise InputError(f"the ignore list's pattern {error.pattern!r} is invalid: {error}") from None

    def __contains__(self, module: str) -> bool:
        if not self.entries:
            return False
        last = module.rpartition(".")[2]
        names = [module]
        if last in FUSED_INTO:
            # The list may name the fused layer that this module is a part of.
            names.append(module.removesuffix(last) + FUSED_INTO[last])
        return any(self._is_named(name) or any(pattern.match(name) for pattern in self._patterns) for name in names)

    def _is_named(self, module: str) -> bool:
        """Whether a plain entry is a run of the parts of the module's name."""
        parts = module.split(".")
        return any(
            ".".join(parts[start:stop]) in self._plain
            for stop, part in enumerate(parts, 1)
            if part in self._last_parts
            for start in range(stop)
        )
