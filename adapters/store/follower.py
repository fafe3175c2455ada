"""Bringing a store's versions into engines, with no trainer alive."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fp8sync.adapters.store.copy import LocalCopy, Progress
from fp8sync.adapters.store.records import DamagedError, Version
from fp8sync.adapters.store.versions import Versions
from fp8sync.bridge import Bridge, Engine, InputError, Options, PeerError, SyncError, SyncReport
from fp8sync.bridge.errors import some

log = logging.getLogger("fp8sync")
_LOOK_SECONDS = 0.5
_RETRY_SECONDS = 5.0  # after a failure of the store, of a version or of an engine


class Follower:
    """Keeps `engines` on the newest version of the store at `url`. `options` are the bridge's.

    `progress(done, total)` is told of the bytes that are downloaded.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        engines: Iterable[Engine],
        *,
        progress: Progress | None = None,
        **options: Any,
    ) -> None:
        self._versions = Versions(os.fspath(url))
        self._engines = list(engines)
        self._progress = progress or (lambda done, total: None)
        self._options: dict[str, Any] = {"staged": "if_room"} | options
        self._timeout = Options.of(self._options).timeout
        self._copy = LocalCopy(self._versions)
        self._bridge: Bridge | None = None
        self._recipe: object = None  # that the bridge was made for
        self._synced: Version | None = None
        self._damaged_at: dict[int, float] = {}  # by number
        self._has_updated = False

    def find(self, step: int) -> Version:
        """The newest version with this step. Raises InputError if there is none."""
        versions = list(self._versions.readable(self._versions.numbers()))
        if found := [version for version in versions if version.step == step]:
            return found[-1]
        steps = some([str(version.step) for version in reversed(versions)], 20)
        raise InputError(f"{self._versions.url} has no step {step}; " + (f"it has {steps}" if steps else "it is empty"))

    def sync(self, step: int | None = None) -> SyncReport:
        """Bring this step into the engines, or else wait for a version that is newer than the last, and bring that."""
        if step is not None:
            self._load(self.find(step))
        else:
            self._wait_for_a_version(unless=lambda: False)
            while not self._load_newer():
                time.sleep(_LOOK_SECONDS)
        return self._sync()

    def follow(self) -> Iterator[SyncReport]:
        """Sync each newer version, without end. An engine that has failed or restarted gets the current one again.

        It raises only while no engine has been updated yet, and then not for one that does not answer.
        """
        self._wait_for_a_version(unless=self._versions.storage.exists)
        while True:
            pause = _LOOK_SECONDS
            try:
                report = self._sync() if self._load_newer() else self._heal()
                if report:
                    pause = _RETRY_SECONDS if report.failed else 0
                    yield report
            except (SyncError, OSError) as error:
                if not (self._has_updated or isinstance(error, PeerError)):
                    raise
                log.warning("%s", error)
                pause = _RETRY_SECONDS
            time.sleep(pause)

    def _wait_for_a_version(self, unless: Callable[[], bool]) -> None:
        """The name of an empty store may be a slip, so this raises after one timeout, `unless` that is ruled out."""
        url, deadline = self._versions.url, time.monotonic() + self._timeout
        if self._versions.numbers():
            return
        log.warning("%s has no version yet, so the engines wait for one", url)
        while not (self._versions.numbers() or unless()):
            if time.monotonic() > deadline:
                raise InputError(
                    f"{url} has had no version for {self._timeout:g} s: is that where the trainer publishes?"
                )
            time.sleep(_LOOK_SECONDS)

    def _load_newer(self) -> bool:
        """Load the newest sound version, unless that was synced last. Raises if there are only damaged ones."""
        damage = None
        for number in reversed(self._versions.numbers()):
            if time.monotonic() - self._damaged_at.get(number, -_RETRY_SECONDS) < _RETRY_SECONDS:
                continue
            try:
                version = self._versions.read(number)
                if self._synced and (version == self._synced or self._is_before_synced(version)):
                    return False
                self._load(version)
                return True
            except DamagedError as error:
                if number not in self._versions.numbers():  # it was dropped meanwhile
                    return self._load_newer()
                if number not in self._damaged_at:
                    log.warning("version %d of %s is passed over: %s", number, self._versions.url, error)
                self._damaged_at[number] = time.monotonic()
                damage = damage or error
        if damage and not self._synced:
            raise DamagedError(f"{self._versions.url} has no sound version: {damage}")
        return False

    def _is_before_synced(self, version: Version) -> bool:
        """A store that was emptied counts from 1 again, and its versions are new all the same."""
        assert self._synced is not None
        return version.number < self._synced.number and self._synced.number in self._versions.listed

    def _load(self, version: Version) -> None:
        with self._versions.leased(version.number):
            self._copy.load(version, self._progress)

    def _heal(self) -> SyncReport | None:
        lost = self._bridge.disconnected() if self._bridge else []
        if not (lost and self._synced):
            return None
        if self._copy.version != self._synced:  # a newer one has turned out to be damaged
            self._load(self._synced)
        return self._sync(lost)

    def _sync(self, engines: list[str] | None = None) -> SyncReport:
        version = self._copy.version
        assert version is not None
        recipe = version.power_of_two, version.compute_dtype
        if self._bridge is None or recipe != self._recipe:
            self.close()
            self._bridge, self._recipe = Bridge(self._copy, self._engines, **self._options), recipe
        self._synced = version
        report = self._bridge.sync(step=version.step, engines=engines)
        self._has_updated = True
        return report

    def close(self) -> None:
        if self._bridge:
            self._bridge.close()
        self._bridge = None
