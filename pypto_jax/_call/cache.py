"""A kernel's recordings, and which of them serves a call."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TypeVar

from ..tracing.jaxprs.compat import without_mesh
from ..tracing.passes.optimise import STEPS
from ..tracing.record.sizes import Sizes
from .signatures import Arguments, Settings, Signature, record
from .templates import SECONDS_TO_EARN, Sized, Templates

MAX_CACHED_SIGNATURES = 128

T = TypeVar("T")


class Recordings:
    """With `records_again`, recording runs no code of the user's, and fixed sizes deserve it."""

    def __init__(
        self, name: str, settings: Settings, records_again: bool, on_eviction: Callable[[], None]
    ) -> None:
        self._name, self._settings, self._records_again = name, settings, records_again
        self._signatures: collections.OrderedDict[Hashable, Signature] = collections.OrderedDict()
        self._templates: collections.OrderedDict[Hashable, Templates] = collections.OrderedDict()
        self._on_eviction, self._lock = on_eviction, threading.Lock()
        is_plain = settings.steps == STEPS and not settings.fp32
        self.shares_code = is_plain and settings.cpu != "xla"

    def _cached(
        self, entries: collections.OrderedDict[Hashable, T], key: Hashable, make: Callable[[], T]
    ) -> T:
        with self._lock:
            entry = entries.get(key)
        if entry is None:
            with without_mesh():
                entry = make()
        with self._lock:
            entries[key] = entry
            entries.move_to_end(key)
            if len(entries) > MAX_CACHED_SIGNATURES:
                entries.popitem(last=False)
                self._on_eviction()
        return entry

    def fixed(self, arguments: Arguments) -> Signature:
        """The call as a Program with fixed sizes."""
        return self._cached(self._signatures, arguments.key, lambda: self._make(arguments, False))

    def on_cpu(self, arguments: Arguments) -> Signature:
        """For concrete arrays on the CPU: perhaps the one machine code that serves every size."""
        if not (self.shares_code and arguments.has_sizes):
            return self.fixed(arguments)
        key = "any size", arguments.key
        signature = self._cached(self._signatures, key, lambda: self._make(arguments, True))
        compiled = signature.compiled
        if isinstance(compiled, Sized) and compiled.seconds >= SECONDS_TO_EARN:
            earned = ("compiled", "for these sizes alone, since they are called often")
            signature = replace(self.fixed(arguments), facts=(*signature.facts[:-1], earned))
            self._signatures[key] = signature
        return signature

    def _make(self, arguments: Arguments, may_share: bool) -> Signature:
        def plainly(is_retry: bool = False) -> Signature:
            if (known := self._signatures.get(arguments.key)) is None:
                sizes = Sizes(is_retry=is_retry)
                known = record(self._name, arguments, sizes, self._settings.compiled)
            return self._cached(self._signatures, arguments.key, lambda: known)

        if not arguments.has_sizes or (self._records_again and not may_share):
            return plainly()
        free = arguments.free_axes()
        numbers = [*(arguments.sources[k].shape[axis] for k, axis in free), *arguments.call.numbers]
        key = arguments.key_without(free)
        templates = self._cached(self._templates, key, lambda: Templates(self._name))
        tries = not templates.is_hopeless
        found = templates.find(arguments, numbers) if tries else None
        if found is None:
            signature, where = plainly(is_retry=tries), templates.obstacle
            templates.note_fixed()
            cause = f"{where}  {where.text}".rstrip() if where else "how the arrays are used"
            return replace(signature, facts=(("sizes", f"all fixed by {cause}"),))
        template, given = found
        if not may_share:
            return replace(template.fixed(given, self._settings), facts=template.facts)
        if refusal := template.refusal(given):
            signature, compiled = self.fixed(arguments), f"for these sizes alone: {refusal}"
        else:
            signature, compiled = template.sized(given), "once, for all free sizes"
        return replace(signature, facts=(*template.facts, ("compiled", compiled)))
