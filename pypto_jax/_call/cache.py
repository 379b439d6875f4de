"""A kernel's recordings, and which of them serves a call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..tracing.jaxprs.compat import without_mesh
from ..tracing.record.sizes import Sizes
from .garbage import collecting_seldom
from .lru import LruCache
from .signatures import Arguments, Settings, Signature, record
from .templates import Templates

MAX_CACHED_SIGNATURES = 128
# Recordings of one signature for different states of the globals, as when a flag goes to and fro.
_MAX_VARIANTS = 8


class Recordings:
    def __init__(self, name: str, settings: Settings, on_eviction: Callable[[], None]) -> None:
        self._name, self._settings = name, settings
        self._signatures = LruCache[list[Signature]](MAX_CACHED_SIGNATURES, on_eviction)
        self._templates = LruCache[Templates](MAX_CACHED_SIGNATURES)

    def find(self, arguments: Arguments, fixes_sizes: bool) -> Signature:
        """With `fixes_sizes`, the body is given every size as a number."""
        is_free = arguments.has_sizes and not fixes_sizes
        variants = self._signatures.get((arguments.key, is_free), list)
        for signature in variants:
            if signature.guards.hold():
                return signature
        variants[:] = [old for old in variants if not old.guards.holds_arrays][: _MAX_VARIANTS - 1]
        with without_mesh(), collecting_seldom():
            signature = self._from_template(arguments) if is_free else self._recorded(arguments)
        variants.insert(0, signature)
        return signature

    def _recorded(self, arguments: Arguments) -> Signature:
        arguments.call.on_recording()
        return record(self._name, arguments, Sizes(), self._settings)

    def _from_template(self, arguments: Arguments) -> Signature:
        key = arguments.template_key
        templates = self._templates.get(key, lambda: Templates(self._name, self._settings))
        if signature := templates.find(arguments):
            return signature
        arguments.call.on_recording()
        if not templates.is_hopeless and (signature := templates.record(arguments)):
            return signature
        signature, where = (
            record(self._name, arguments, Sizes(), self._settings),
            templates.obstacle,
        )
        templates.note_fixed()
        cause = f"{where}  {where.text}".rstrip() if where else "how the arrays are used"
        return replace(signature, facts=(("sizes", f"all fixed by {cause}"),))
