"""Changing another library's attributes for the length of one call."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """Give a module or a class these attributes meanwhile, also those that it lacks."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in values:
            if name in before:
                setattr(owner, name, before[name])
            else:
                delattr(owner, name)
