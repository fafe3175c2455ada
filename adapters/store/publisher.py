"""`Store`: an engine whose ranks are the trainer's own, and whose commit puts a version into a store."""

import contextlib
import logging
import os
import secrets
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.models.fusion import sharing_a_scale
from fp8sync.adapters.store.dealing import Wanted, regions_of, stored_specs
from fp8sync.adapters.store.dropping import drop_old
from fp8sync.adapters.store.parts import HOST, PartWriter
from fp8sync.adapters.store.records import Blob, Part, Version, seal, sha256, unseal
from fp8sync.adapters.store.versions import Versions, manifest_key, side_by_side
from fp8sync.bridge import Engine, InputError, Layout, Network, Pulse, Receiver, RefusedError, Sink, SyncError
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.options import whole_number
from fp8sync.bridge.protocol.messages import Offer
from fp8sync.transport.address import any_port

log = logging.getLogger("fp8sync")


class Store(Engine):
    """Publishes each version to `url`: a folder, or `s3://`, `gs://` or `az://`. Pass it on every trainer rank.

    At least the newest `keep` versions stay. One in `whole_every` is whole, and the others are lossless deltas.
    `format`, `only` and `ignore` have it quantize as an engine would. Without them, it holds what the trainer has.
    """

    in_process = True
    generates = False

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        keep: int = 10,
        whole_every: int = 10,
        format: str | None = None,
        only: str | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        self.name = self.part_of = os.fspath(url)
        keep, whole_every = whole_number("keep", keep), whole_number("whole_every", whole_every)
        if min(keep, whole_every) < 1:
            raise InputError(f"keep and whole_every must be at least 1, not {keep} and {whole_every}")
        wanted = Wanted(Choice.of(format, only), [ignore] if isinstance(ignore, str) else list(ignore))
        self._sink = _StoreSink(Versions(self.name), wanted, keep, whole_every)
        self._receiver: Receiver | None = None

    def take_place(self, rank: int, ranks: int) -> None:
        self.parts = ranks
        self._sink.rank, self._sink.ranks = rank, ranks

    def locate(self, network: Network, timeout: float) -> list[str]:
        if self._receiver is None:
            self._receiver = Receiver(self._sink, any_port(network.host), network=network).start()
            weakref.finalize(self, self._receiver.stop)
        return [self._receiver.address]


class _StoreSink(Sink):
    """Each rank writes its objects in `finish`. The first then writes the manifest in `commit`.

    Any failure ends the session, and each session starts with a whole version. So no delta builds on a failed one.
    """

    in_place = False
    keeps_files = True
    rank, ranks = 0, 1

    def __init__(self, versions: Versions, wanted: Wanted, keep: int, whole_every: int) -> None:
        self._versions = versions
        self._wanted = wanted
        self._keep = keep
        self._whole_every = whole_every
        self._publisher = secrets.token_hex(8)
        self._last: Version | None = None  # that this rank has published
        self._writer: PartWriter | None = None
        self._may_be_visible = False  # the update that is under way

    def describe(self) -> dict[str, str]:
        with self._naming_the_store():
            return {"engine": "store", "versions": str(len(self._versions.numbers()))}

    def see_offer(self, offer: Offer) -> None:
        self._offer = offer
        self.keeps_files = self.rank == 0

    def layout(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        with self._naming_the_store():
            self.version = max(self._versions.numbers(), default=0)
        specs = stored_specs(offered, self._wanted, self._offer.terms.compute_dtype)
        self._writer = None  # frees its memory first
        regions = regions_of(self.rank, self._offer.catalog, specs)
        writer = self._writer = PartWriter(self._versions, regions, keeps_last=self._whole_every > 1)
        self._written = 0  # in this session
        converted = [spec for spec, as_offered in zip(specs, offered, strict=True) if spec != as_offered]
        return Layout(writer.held, lambda: [writer.buffer], HOST, fused=sharing_a_scale(converted))

    def begin(self, files: Mapping[str, bytes], pulse: Pulse) -> None:
        self._files, self._pulse = files, pulse
        self._may_be_visible = False
        if self.rank == 0:
            with self._naming_the_store():
                self._next_number()

    @property
    def _folder(self) -> str:
        return f"objects/{self.update_name}"

    @property
    def _is_whole(self) -> bool:
        return self._written % self._whole_every == 0

    def finish(self, pulse: Pulse) -> None:
        assert self._writer is not None
        with self._naming_the_store():
            try:
                part = self._writer.write(f"{self._folder}/{self.rank}-", pulse, is_whole=self._is_whole)
                self._file_blobs = self._write_files() if self.rank == 0 else {}
                self._versions.storage.put(self._part_key(self.rank), seal(part))
            except OSError:
                self._discard()  # no manifest can follow, and the store may be full
                raise

    def _part_key(self, rank: int) -> str:
        return f"{self._folder}/{rank}-part.json"

    def _write_files(self) -> dict[str, Blob]:
        known = {} if self._is_whole or not self._last else {blob.sha256: blob for blob in self._last.files.values()}
        blobs = {}
        for number, (name, content) in enumerate(self._files.items()):
            blobs[name] = known.get(sha256(content)) or self._versions.put(f"{self._folder}/file-{number}", content)
            self._pulse()
        return blobs

    def commit(self, version: int) -> None:
        if self.rank == 0:
            with self._naming_the_store():
                self._publish()
            try:
                self._delete(map(self._part_key, range(self.ranks)))
                drop_old(self._versions, self._keep, self._pulse)
            except OSError as error:  # the version stands, and the next one tries again
                log.warning("could not drop old versions from %s: %s", self._versions.url, error)
        self._written += 1
        super().commit(version)

    def _publish(self) -> None:
        storage, terms = self._versions.storage, self._offer.terms
        parts = side_by_side(self._read_part, range(self.ranks), lambda _: self._pulse())
        has_base = any(chunk.whole is None for part in parts for chunk in part.chunks)
        while True:
            version = Version(
                number=self._next_number(),
                step=self.weight_version,
                publisher=self._publisher,
                base=self._last.number if has_base and self._last else None,
                power_of_two=terms.power_of_two,
                compute_dtype=terms.compute_dtype,
                files=self._file_blobs,
                parts=parts,
            )
            self._require_complete(version)
            self._may_be_visible = True
            with contextlib.suppress(FileExistsError):  # another publisher was quicker
                storage.put(manifest_key(version.number), seal(version), if_absent=True)
                self._last = version
                return

    def _read_part(self, rank: int) -> Part:
        key = self._part_key(rank)
        try:
            part: Part = unseal(key, self._versions.storage.get(key), Part)
        except FileNotFoundError:
            raise InputError(f"the first rank does not see what rank {rank} wrote: all must share the store") from None
        return part

    def _next_number(self) -> int:
        """Of two publishers, the one that has started later goes on."""
        numbers = self._versions.numbers()
        for newest in self._versions.readable(numbers[-1:]):
            if self._last and newest.publisher != self._publisher:
                raise RefusedError(f"another trainer has taken over this store, and has published step {newest.step}")
        return max(numbers, default=0) + 1

    def _require_complete(self, version: Version) -> None:
        """Someone may have emptied the store meanwhile. The next sync then writes a whole version."""
        written = self._versions.storage.list(self._folder)
        own = [blob for blob in version.blobs if blob.key.startswith(f"{self._folder}/")]
        lacks_objects = any(blob.key not in written or written[blob.key].size != blob.size for blob in own)
        lacks_base = not self._is_whole and self._last and self._last.number not in self._versions.listed
        if lacks_objects or lacks_base:
            raise SyncError("objects were deleted from the store while a version was being published")

    def abort(self) -> None:
        if self.rank == 0 and not self._may_be_visible:
            self._discard()

    def _discard(self) -> None:
        with contextlib.suppress(OSError):
            self._delete(self._versions.storage.list(self._folder))

    def _delete(self, keys: Iterable[str]) -> None:
        side_by_side(self._versions.storage.delete, keys, lambda _: self._pulse())

    @contextlib.contextmanager
    def _naming_the_store(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SyncError(f"cannot publish to {self._versions.url}: {error}") from None
