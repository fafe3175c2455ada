"""A store of versions in a folder or an object store. A trainer publishes to it, and replicas follow by themselves."""

from fp8sync.adapters.store.follower import Follower
from fp8sync.adapters.store.publisher import Store

__all__ = ["Follower", "Store"]
