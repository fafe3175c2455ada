"""The versions in a store: listing and reading them, and the leases that keep one from being dropped meanwhile."""

import contextlib
import logging
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from fp8sync.adapters.store.records import Blob, DamagedError, Version, seal, sha256, unseal
from fp8sync.adapters.store.storage import Data, Stat, storage_at

log = logging.getLogger("fp8sync")
T = TypeVar("T")
R = TypeVar("R")

LEASE_SECONDS = 120
_RENEWAL_SECONDS = 20
_THREADS = 8
_MANIFEST = re.compile(r"versions/(\d{12})\.json")


def manifest_key(number: int) -> str:
    return f"versions/{number:012d}.json"


class Versions:
    """A version is in the store once its manifest is. Nothing that a manifest names ever changes."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.storage = storage_at(url)
        self.listed: dict[int, Stat] = {}  # the manifests by number, as of the last listing
        self._read: dict[int, Version] = {}

    def numbers(self) -> list[int]:
        """From the oldest to the newest."""
        listed = self.storage.list("versions").items()
        found = {int(match[1]): stat for key, stat in listed if (match := _MANIFEST.fullmatch(key))}
        # A store that was emptied gives its numbers out again.
        self._read = {number: each for number, each in self._read.items() if found.get(number) == self.listed[number]}
        self.listed = found
        return sorted(found)

    def read(self, number: int) -> Version:
        if number in self._read:
            return self._read[number]
        key = manifest_key(number)
        version: Version = unseal(key, self._get(key), Version)
        if version.number != number or (version.base is not None and version.base >= number):
            raise DamagedError(f"{key} is the manifest of another version")
        if number in self.listed:
            self._read[number] = version
        return version

    def readable(self, numbers: Iterable[int]) -> Iterator[Version]:
        """Those whose manifests are sound."""
        for number in numbers:
            with contextlib.suppress(DamagedError):
                yield self.read(number)

    def put(self, key: str, data: Data) -> Blob:
        self.storage.put(key, data)
        return Blob(key, len(data), sha256(data))

    def get(self, blob: Blob) -> Data:
        data = self._get(blob.key)
        if len(data) != blob.size or sha256(data) != blob.sha256:
            raise DamagedError(f"{blob.key} is damaged: its checksum differs")
        return data

    def _get(self, key: str) -> Data:
        try:
            return self.storage.get(key)
        except FileNotFoundError:
            raise DamagedError(f"{key} is missing") from None

    @contextlib.contextmanager
    def leased(self, number: int) -> Iterator[None]:
        """Ask the publisher to keep a version. A reader that may not write goes without."""
        key, is_over = f"leases/{secrets.token_hex(8)}.json", threading.Event()

        def renew() -> None:
            try:
                self.storage.put(key, seal(number))
            except OSError as error:
                log.info("cannot lease version %d of %s: %s", number, self.url, error)

        def keep_renewing() -> None:
            while not is_over.wait(_RENEWAL_SECONDS):
                renew()

        renew()
        renewing = threading.Thread(target=keep_renewing, daemon=True, name="fp8sync-lease")
        renewing.start()
        try:
            yield
        finally:
            is_over.set()
            renewing.join()
            with contextlib.suppress(OSError):
                self.storage.delete(key)


def side_by_side(work: Callable[[T], R], items: Iterable[T], done: Callable[[T], object]) -> list[R]:
    """The results, in order. `done` is called on this thread after each item. The first error ends all."""
    pool = ThreadPoolExecutor(_THREADS, "fp8sync-store")
    try:
        futures = {pool.submit(work, item): item for item in items}
        for future in as_completed(futures):
            future.result()
            done(futures[future])
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)
