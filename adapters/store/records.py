"""The store's format, as in docs/contributing/stored.md. What a release has written, every later one must read."""

import hashlib
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from fp8sync.adapters.store.storage import Data
from fp8sync.bridge.errors import InputError, SyncError
from fp8sync.bridge.formats import Box, Format, Region, Spelled, TensorSpec
from fp8sync.bridge.layout import Arena, Held, Place

FORMAT = 1
Key = Annotated[str, msgspec.Meta(pattern=r"^objects/[\w-]+/\w[\w.-]*$")]


class DamagedError(SyncError):
    """Something that a version needs is missing from the store, or is not what was written."""


class Blob(msgspec.Struct, frozen=True):
    """An object."""

    key: Key
    size: int
    sha256: str


class Chunk(msgspec.Struct, frozen=True, omit_defaults=True):
    """A stretch of a part's bytes. With neither `whole` nor `patch`, it is as in the base."""

    size: int
    sha256: str
    whole: Blob | None = None
    patch: Blob | None = None


class Part(msgspec.Struct, frozen=True):
    """What one trainer rank has written: its chunks in order, and a list of the `StoredRegion`s that lie in them."""

    regions: Blob
    chunks: list[Chunk]

    @property
    def blobs(self) -> Iterator[Blob]:
        yield self.regions
        yield from (blob for chunk in self.chunks for blob in (chunk.whole, chunk.patch) if blob)


class Version(msgspec.Struct, frozen=True):
    """One version's manifest."""

    number: int  # the store's own count
    step: int  # the trainer's label
    publisher: str
    base: int | None  # the number of the version that its patches build on
    power_of_two: bool
    compute_dtype: str | None
    files: dict[str, Blob]
    parts: list[Part]

    @property
    def blobs(self) -> Iterator[Blob]:
        yield from self.files.values()
        yield from (blob for part in self.parts for blob in part.blobs)


class _Sealed(msgspec.Struct):
    format: int
    sha256: str  # of the text of `content`
    content: msgspec.Raw


class StoredRegion(msgspec.Struct, omit_defaults=True):
    """A rectangle of a tensor. Each of its planes starts at one of `offsets`, and has no gaps between its rows."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    box: tuple[int, int, int, int]
    offsets: list[int]
    block: tuple[int, int] | None = None
    scale: str | None = None
    tensor_scale: Any = None
    columnwise: bool = False
    grid: tuple[int, int] = (0, 0)
    spelling: tuple[tuple[str, tuple[int, ...], str], ...] = ()

    @classmethod
    def of(cls, held: Held) -> "StoredRegion":
        spec, format = held.spec, held.spec.format
        top, left, bottom, right = held.box
        return cls(
            name=spec.name,
            shape=spec.shape,
            dtype=format.dtype,
            box=(top, left, bottom, right),
            offsets=[place.offset for place in held.places],
            block=format.block,
            scale=format.scale,
            tensor_scale=format.tensor_scale,
            columnwise=format.columnwise,
            grid=held.grid,
            spelling=tuple((each.suffix, each.shape, each.dtype) for each in spec.spelling),
        )

    def held_in(self, buffer: int) -> Held:
        format = Format(self.dtype, self.block, self.scale, self.tensor_scale, self.columnwise)
        spec = TensorSpec(self.name, self.shape, format, tuple(Spelled(*each) for each in self.spelling))
        region = Region(spec, Box(*self.box), self.grid)
        packed = zip(self.offsets, Arena(buffer).hold(region).places, strict=True)
        return Held.at(region, [Place(buffer, offset, place.stride) for offset, place in packed])


def sha256(data: Data) -> str:
    return hashlib.sha256(data).hexdigest()


def seal(record: object) -> bytes:
    """`record` as JSON, with the format's version and a checksum."""
    content = msgspec.json.encode(record)
    return msgspec.json.encode(_Sealed(FORMAT, sha256(content), msgspec.Raw(content)))


def unseal(key: str, data: Data, kind: Any) -> Any:
    try:
        sealed = msgspec.json.decode(data, type=_Sealed)
        if sha256(bytes(sealed.content)) != sealed.sha256:
            raise DamagedError(f"{key} is damaged: its checksum differs")
        if sealed.format > FORMAT:
            raise InputError(f"{key} is in format {sealed.format}, and this release reads {FORMAT}: upgrade fp8sync")
        return msgspec.json.decode(sealed.content, type=kind)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise DamagedError(f"{key} is damaged: {error}") from None
