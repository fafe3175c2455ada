"""The few things that a store needs of a folder or an object store."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, Protocol

from fp8sync.bridge.errors import InputError

Data = bytes | memoryview


class Stat(NamedTuple):
    size: int
    modified: float  # by the storage's own clock, in seconds
    tag: object  # differs once another object has taken the key


class Storage(Protocol):
    """Objects by key. Each appears whole or not at all. Every error is an OSError."""

    def put(self, key: str, data: Data, *, if_absent: bool = False) -> None:
        """With `if_absent`, only one of several writers succeeds. The others get FileExistsError."""

    def get(self, key: str) -> Data:
        """Raises FileNotFoundError if there is none."""

    def list(self, folder: str) -> dict[str, Stat]:
        """All objects below `folder`, by key."""

    def delete(self, key: str) -> None:
        """It need not exist."""

    def exists(self) -> bool:
        """Whether the folder or the bucket is there, even with nothing in it."""


def storage_at(url: str) -> Storage:
    """Touches nothing yet."""
    if not url.strip():
        raise InputError("a store needs a folder or a URL, such as s3://BUCKET/PATH")
    if "://" not in url or url.startswith("file://"):
        return Folder(Path(url.removeprefix("file://")).expanduser().absolute())
    return ObjectStore(url)


class Folder:
    """A local or shared folder. It must allow hard links."""

    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise InputError(f"{root} is a file, and a store needs a folder")
        self._root = root

    def put(self, key: str, data: Data, *, if_absent: bool = False) -> None:
        path = self._root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{secrets.token_hex(8)}.partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            (os.link if if_absent else os.replace)(partial, path)
        finally:
            partial.unlink(missing_ok=True)

    def get(self, key: str) -> Data:
        return (self._root / key).read_bytes()

    def list(self, folder: str) -> dict[str, Stat]:
        found = {}
        for parent, _, names in os.walk(self._root / folder, onerror=_unless_missing):
            for path in (Path(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):  # it was deleted meanwhile
                    stat = path.stat()
                    found[str(path.relative_to(self._root))] = Stat(
                        stat.st_size, stat.st_mtime, (stat.st_ino, stat.st_mtime_ns)
                    )
        return found

    def delete(self, key: str) -> None:
        path = self._root / key
        path.unlink(missing_ok=True)
        if path.parent.parent != self._root:
            with contextlib.suppress(OSError):  # it is not empty yet
                path.parent.rmdir()

    def exists(self) -> bool:
        return self._root.is_dir()


def _unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


class ObjectStore:
    """S3, Google Cloud Storage or Azure, through `obstore`, which takes its credentials from the environment."""

    def __init__(self, url: str) -> None:
        try:
            from obstore.store import from_url
        except ImportError:
            raise InputError(f"{url} needs the `store` extra, which brings obstore; a folder needs none") from None
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT") or ""
        try:
            self._store = from_url(
                url,
                client_options={"allow_http": endpoint.startswith("http://"), "timeout": timedelta(minutes=10)},
                retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=20)},
            )
        except Exception as error:
            raise InputError(f"{url} is not the URL of a store: {_first_line(error)}") from None

    def put(self, key: str, data: Data, *, if_absent: bool = False) -> None:
        with _as_os_errors():
            self._store.put(key, data, mode="create" if if_absent else "overwrite", use_multipart=False)

    def get(self, key: str) -> Data:
        with _as_os_errors():
            return memoryview(self._store.get(key).bytes())

    def list(self, folder: str) -> dict[str, Stat]:
        with _as_os_errors():
            listed = self._store.list(folder).collect()
        return {each["path"]: Stat(each["size"], each["last_modified"].timestamp(), each["e_tag"]) for each in listed}

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            self._store.delete(key)

    def exists(self) -> bool:
        return True  # a missing bucket fails every listing


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    from obstore import exceptions

    try:
        yield
    except (exceptions.AlreadyExistsError, exceptions.PreconditionError) as error:
        raise FileExistsError(_first_line(error)) from None
    except exceptions.BaseError as error:
        raise OSError(_first_line(error)) from None


def _first_line(error: Exception) -> str:
    """obstore adds a long trace."""
    return str(error).partition("\n")[0]
