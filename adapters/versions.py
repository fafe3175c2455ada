"""The versions of other projects that fp8sync is tested with, and what a user is told of any other."""

import contextlib
import importlib.metadata
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from fp8sync.bridge.errors import InputError, RefusedError

log = logging.getLogger("fp8sync")


class Tested(NamedTuple):
    """The releases of a package from `oldest` to `newest`. Parts of a version beyond those given do not count."""

    package: str
    oldest: str
    newest: str

    def doubt(self) -> str | None:
        """What to tell the user, unless the installed version is one of these."""
        tested = self.oldest if self.oldest == self.newest else f"{self.oldest} to {self.newest}"
        try:
            installed = importlib.metadata.version(self.package)
        except importlib.metadata.PackageNotFoundError:
            return f"fp8sync needs {self.package} {tested} for this, and none is installed"
        newest = _numbers(self.newest)
        if _numbers(self.oldest) <= _numbers(installed) and _numbers(installed)[: len(newest)] <= newest:
            return None
        return f"fp8sync is tested with {self.package} {tested}, and {installed} is installed"

    def is_installed(self) -> bool:
        """Whether the installed version is one of these."""
        return self.doubt() is None

    def warn(self) -> None:
        """For a package that is only read: another version may well work."""
        if doubt := self.doubt():
            log.warning("%s", doubt)

    def require(self) -> None:
        """For a package that is patched: in another version, a patch could be passed by in silence."""
        if doubt := self.doubt():
            raise InputError(doubt)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Where an untested version lacks a name that the block uses, raise RefusedError and say so."""
        try:
            yield
        except (AttributeError, ImportError, TypeError) as error:
            if doubt := self.doubt():
                raise RefusedError(f"{doubt}, which does not work: {error}") from None
            raise


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


VLLM = Tested("vllm", "0.24", "0.36")
OLD_VLLM = Tested("vllm", "0.24", "0.34")  # these take fewer spellings of the formats
SGLANG = Tested("sglang", "0.5.12", "1.0.1")
MEGATRON_BRIDGE = Tested("megatron-bridge", "0.5.1", "0.8")
MEGATRON_CORE = Tested("megatron-core", "0.18.2", "0.21")
TRANSFORMER_ENGINE = Tested("transformer-engine", "2.12", "2.12")
PEFT = Tested("peft", "0.21", "0.22")
TRL = Tested("trl", "1.20", "1.21")
VERL = Tested("verl", "0.9.1", "0.9.1")
