"""Hiding the KV blocks of older weights from new requests, while running requests go on using theirs."""

import functools
import secrets
import weakref
from typing import Any


class VersionSalt:
    """Adds a word that stands for the current weights to each request's `cache_salt`.

    vLLM mixes that salt into the hash of a request's first block, and each later hash chains from the one before.
    A request keeps its word for as long as it holds blocks. So all that it fills or frees after a sync stays under
    the old word, which no request looks up again. vLLM reuses such blocks as it does any that are free.
    """

    def __init__(self, kv_cache_manager: Any) -> None:
        self._word = ""  # none is needed while the cache holds only one version's blocks
        self._words: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # by request
        look_up = kv_cache_manager.get_computed_blocks

        # A request asks this just when it holds no block: at its start, and after each preemption.
        # Hashing it again only then spreads the work for a long queue over many steps.
        @functools.wraps(look_up)
        def look_up_in_this_version(request: Any, *arguments: Any, **keywords: Any) -> Any:
            self.apply(request)
            return look_up(request, *arguments, **keywords)

        kv_cache_manager.get_computed_blocks = look_up_in_this_version

    def renew(self) -> None:
        """The weights have changed. The word is random, so that no client's own salt can equal it."""
        self._word = f"fp8sync-{secrets.token_hex(8)}:"

    def drop(self) -> None:
        """The cache is empty, and no request holds a block."""
        self._word = ""

    def apply(self, request: Any) -> None:
        """Put a request that holds no block under the current word."""
        earlier = self._words.get(request, "")
        if earlier == self._word:
            return
        own_salt = (request.cache_salt or "").removeprefix(earlier)
        request.cache_salt = self._word + own_salt or None
        request.block_hashes.clear()
        request.update_block_hashes()
        self._words[request] = self._word
