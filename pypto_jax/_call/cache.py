"""A kernel's recordings, and which of them serves a call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..tracing.jaxprs.compat import without_mesh
from ..tracing.record.sizes import Sizes
from .lru import LruCache
from .signatures import Arguments, Settings, Signature, record
from .templates import Templates

MAX_CACHED_SIGNATURES = 128


class Recordings:
    def __init__(self, name: str, settings: Settings, on_eviction: Callable[[], None]) -> None:
        self._name, self._settings = name, settings
        self._signatures = LruCache[Signature](MAX_CACHED_SIGNATURES, on_eviction)
        self._templates = LruCache[Templates](MAX_CACHED_SIGNATURES)

    def find(self, arguments: Arguments, fixes_sizes: bool) -> Signature:
        """With `fixes_sizes`, the body is given every size as a number."""
        is_free = arguments.has_sizes and not fixes_sizes
        make = self._from_template if is_free else self._recorded
        return self._signatures.get((arguments.key, is_free), lambda: make(arguments))

    def _recorded(self, arguments: Arguments, is_retry: bool = False) -> Signature:
        with without_mesh():
            return record(self._name, arguments, Sizes(is_retry=is_retry), self._settings)

    def _from_template(self, arguments: Arguments) -> Signature:
        key = arguments.template_key
        templates = self._templates.get(key, lambda: Templates(self._name, self._settings))
        tries = not templates.is_hopeless
        with without_mesh():
            if tries and (signature := templates.find(arguments)):
                return signature
        signature, where = self._recorded(arguments, is_retry=tries), templates.obstacle
        templates.note_fixed()
        cause = f"{where}  {where.text}".rstrip() if where else "how the arrays are used"
        return replace(signature, facts=(("sizes", f"all fixed by {cause}"),))
