"""The code that every kernel shares: the ways in, a fork-join thread pool, and Ctrl-C.

XLA enters through `handler`, and Python through `run_on_memory`. Both end in `run`, which calls
the kernel. For a parallel loop the kernel calls `share`, which schedules it dynamically: each
thread takes the next chunk of iterations from an atomic counter, until none is left.

A test checks the layouts of XLA's structures against `xla/ffi/api/c_api.h`.
"""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Hashable, Sequence
from ctypes import c_int32, c_int64, c_void_p
from typing import Any

from ..processor import Processor
from .llvm import Reg, StackSlot, Writer

ALIGNMENT = 64
BUCKETS = 1024
INTERRUPTED = "The kernel was stopped by Ctrl-C."
# The oldest version of XLA's interface that has everything used here.
_API_VERSION = (0, 3)
_METADATA_EXTENSION, _EXECUTE, _CANCELLED, _NOT_FOUND, EXHAUSTED = 1, 3, 1, 5, 8
# Each thread takes about this many chunks of a loop, which evens out unequal iterations.
_CHUNKS_PER_THREAD = 16
_SIGINT = 2
# With this many iterations for each thread, little is lost if they do not divide evenly.
_EVEN_ENOUGH = 4
_SPINS = 200


class Xla(enum.IntEnum):
    """Byte offsets, each named for its structure and its field."""

    CallFrame__extension_start = 8
    CallFrame__api = 16
    CallFrame__ctx = 24
    CallFrame__stage = 32
    CallFrame__args = 40
    CallFrame__rets = 80
    CallFrame__attrs = 120
    Args__size = 16
    Args__args = 32
    Rets__size = 16
    Rets__rets = 32
    Attrs__attrs = 40
    Scalar__value = 8
    Buffer__data = 24
    Metadata_Extension__metadata = 24
    Metadata__api_version = 8
    Metadata__traits = 32
    Api_Version__major_version = 16
    Api_Version__minor_version = 20
    Api__XLA_FFI_Error_Create = 48
    Api__XLA_FFI_Error_Destroy = 64
    Api__XLA_FFI_ThreadPool_Schedule = 136
    Api__XLA_FFI_ThreadPool_NumThreads = 144


class Entry(ctypes.Structure):
    """A kernel in the table. Entries stay for ever; `code` is null once it has been freed."""

    _fields_ = [
        ("next", c_void_p),
        ("key", c_int64),
        ("code", c_void_p),
        ("running", c_int64),
        ("common_bytes", c_int64),
        ("private_bytes", c_int64),
        ("threads", c_int64),
    ]


class Request(ctypes.Structure):
    """A call from Python. The arrays' addresses follow it. A null `scratch` is allocated."""

    _fields_ = [
        ("entry", c_void_p),
        ("threads", c_int64),
        ("scratch", c_void_p),
        ("scratch_bytes", c_int64),
    ]


class _CallFields(ctypes.Structure):
    _fields_ = [
        ("arrays", c_void_p),
        ("scratch", c_void_p),
        ("entry", c_void_p),
        ("share", c_void_p),
        ("confirmed", c_void_p),
        ("signals_at_start", c_int64),
        ("threads", c_int64),
        ("api", c_void_p),
        ("context", c_void_p),
        ("is_sharing", c_int64),
        ("tapes", c_void_p),
        ("tape_count", c_int64),
        ("is_exhausted", c_int64),
    ]


class _Tape(ctypes.Structure):
    """Memory that a kernel lets grow, and that is freed however it ends."""

    _fields_ = [("memory", c_void_p), ("size", c_int64)]


TAPE_ENTRY_BYTES = ctypes.sizeof(_Tape)


class _SharedLoop(ctypes.Structure):
    """It is on the heap, and the last holder frees it: a helper may start after the call ends."""

    _fields_ = [
        *((name, c_int64) for name in ("next", "done", "holders", "joined", "count", "chunk")),
        ("task", c_void_p),
        ("captures", c_void_p),
        ("scratch", c_void_p),
        ("private_bytes", c_int64),
    ]


class Globals(ctypes.Structure):
    _fields_ = [
        ("signals", c_int64),  # How many SIGINTs have come, which numbers them.
        ("confirmed", c_int64),  # The number of the last that Python takes for an interrupt.
        ("threads", c_int64),  # The most of XLA's threads that a call may use.
        ("python_handler", c_void_p),  # Python's own for SIGINT.
        ("signal_pipe", c_int32),  # It is told each SIGINT's number.
        ("job_pipe", c_int32),  # Our own pool's threads wait on it for a _SharedLoop.
        ("posted", c_int64),  # How many have been sent through that pipe.
    ]


class _Fields:
    """A pointer to a ctypes structure, in generated code."""

    def __init__(self, layout: Any, pointer: Reg) -> None:
        self._layout, self.pointer = layout, pointer

    def address(self, name: str) -> Reg:
        return self.pointer.offset(getattr(self._layout, name).offset)

    def __getitem__(self, name: str) -> Reg:
        kinds = {c_void_p: "ptr", c_int64: "i64", c_int32: "i32"}
        return self.address(name).load(kinds[dict(self._layout._fields_)[name]])

    def set(self, **values: Reg) -> None:
        for name, value in values.items():
            self.address(name).store(value)

    def add(self, name: str, amount: Reg | int) -> Reg:
        """Add atomically, and give the old value."""
        ir = self.pointer.ir
        step = amount if isinstance(amount, Reg) else ir.constant(amount)
        return ir.result("i64", 1, f"atomicrmw add {self.address(name)}, {step} seq_cst")


def _shared_load(pointer: Reg, kind: str = "i64", order: str = "seq_cst") -> Reg:
    return pointer.ir.result(kind, 1, f"load atomic {kind}, {pointer} {order}, align 8")


class CallFrame:
    """What a kernel's entry is given."""

    def __init__(self, pointer: Reg) -> None:
        self._fields = _Fields(_CallFields, pointer)
        self.scratch = self._fields["scratch"]
        self._confirmed, self._start = self._fields["confirmed"], self._fields["signals_at_start"]

    def array(self, position: int) -> Reg:
        return self._fields["arrays"].offset(position, "ptr").load("ptr")

    def is_interrupted(self) -> Reg:
        return _shared_load(self._confirmed, order="monotonic") > self._start

    def leave_if_interrupted(self) -> None:
        with self.scratch.ir.when(self.is_interrupted()):
            self.scratch.ir.leave()

    def set_tapes(self, table: Reg, keys: Sequence[Hashable]) -> None:
        ir = table.ir
        ir.clear(table, ir.constant(len(keys) * TAPE_ENTRY_BYTES))
        self._fields.set(tapes=table, tape_count=ir.constant(len(keys)))
        self._tapes = {key: table.offset(k * TAPE_ENTRY_BYTES) for k, key in enumerate(keys)}

    def reserve(self, key: Hashable, size: Reg) -> Reg:
        """A tape's memory, with at least so many bytes. No two threads may make it grow."""
        ir, tape = size.ir, _Fields(_Tape, self._tapes[key])
        with ir.when(size > tape["size"], is_rare=True):
            grown = ir.call("realloc", "ptr", 1, (tape["memory"], size * 2))
            with ir.when(grown.compare("eq", ir.null)):
                self._fields.set(is_exhausted=ir.constant(1))
                ir.leave()
            tape.set(memory=grown, size=size * 2)
        return tape["memory"]

    def share(self, task: Reg, captures: Reg, own: Reg, count: Reg, least: Reg, inner: int) -> None:
        """Run `task(captures, scratch, first, last)` over `range(count)`.

        A thread is woken only for `least` iterations or more. Inside another task, `own` is that
        one's scratch. This task has a loop of `inner` trips that threads could share instead.
        """
        arguments = (task, captures, own, count, least, task.ir.constant(inner))
        task.ir.run(self._fields["share"], self._fields.pointer, *arguments)


def runtime_text(processor: Processor) -> str:
    ir = Writer()
    process = _Fields(Globals, ir.zeros("globals", ctypes.sizeof(Globals)))
    _define_work(ir, processor, process)
    _define_share(ir, process)
    _define_signal_handling(ir, process)
    _define_run(ir, processor, process)
    _define_run_on_memory(ir)
    _define_handler(ir, process)
    return str(ir)


def _set_float_mode(ir: Writer, processor: Processor, mode: Reg | None = None) -> Reg:
    """Set the mode, or else IEEE's, and give the old one. XLA's threads flush subnormals."""
    if not processor.is_x86:
        old = ir.call("llvm.aarch64.get.fpcr", "i64", 1, ())
        ir.run("llvm.aarch64.set.fpcr", mode or ir.constant(0))
        return old
    slot = ir.stack("i32")
    ir.run("llvm.x86.sse.stmxcsr", slot)
    old = slot.load("i32")
    slot.store(mode or ir.constant(0x1F80, "i32"))
    ir.run("llvm.x86.sse.ldmxcsr", slot)
    return old


def _define_work(ir: Writer, processor: Processor, process: _Fields) -> None:
    with ir.function("work", ["ptr"]) as (pointer,):
        job = _Fields(_SharedLoop, pointer)
        scratch = job["scratch"].offset(job.add("joined", 1) * job["private_bytes"])
        first = StackSlot(job.add("next", job["chunk"]))
        with ir.while_(lambda: first.get() < job["count"]):
            last = (first.get() + job["chunk"]).intrinsic("smin", job["count"])
            ir.run(job["task"], job["captures"], scratch, first.get(), last)
            job.add("done", last - first.get())
            first.set(job.add("next", job["chunk"]))

    with ir.function("release", ["ptr"]) as (pointer,):
        holders = _Fields(_SharedLoop, pointer).add("holders", -1)
        with ir.when(holders.compare("eq", 1)):
            ir.run("free", pointer)

    with ir.function("help", ["ptr"]) as (pointer,):
        mode = _set_float_mode(ir, processor)
        ir.run("work", pointer)
        _set_float_mode(ir, processor, mode)
        ir.run("release", pointer)

    def await_more(posted: Reg) -> None:
        """A kernel's next loop comes sooner than a sleeping thread would wake."""

        def is_idle() -> Reg:
            return _shared_load(process.address("posted")).compare("eq", posted)

        with ir.count(ir.constant(0), ir.constant(_SPINS), is_idle):
            ir.call("sched_yield", "i32", 1, ())

    with ir.function("serve", ["i32"], is_public=True) as (pipe,):
        message = ir.stack("ptr")
        with ir.while_(lambda: ir.constant(1, "i1")):
            size = ir.call("read", "i64", 1, (pipe, message, ir.constant(8)))
            with ir.when(size.compare("eq", 0)):
                ir.leave()
            with ir.when(size > 0):
                posted = _shared_load(process.address("posted"))
                ir.run("help", message.load("ptr"))
                await_more(posted)


def _ask_xla(api: Reg, function: Xla, *arguments: Reg) -> Reg:
    """Call a function of XLA's on a structure of these fields, and give its result."""
    ir = api.ir
    fields = (ir.constant(8 * (2 + len(arguments))), ir.null, *arguments)
    request = ir.stack(f"[{len(fields)} x i64]")
    for k, field in enumerate(fields):
        request.offset(k, "i64").store(field)
    return ir.call(api.offset(function).load("ptr"), "ptr", 1, [request])


def _define_share(ir: Writer, process: _Fields) -> None:
    """The caller may itself be one of the pool's threads, so it waits for no task that has not
    started: it takes iterations like the others, and waits only for those that they took."""
    with ir.function("share", ["ptr"] * 4 + ["i64"] * 3) as parameters:
        pointer, task, captures, own, count, least, inner = parameters
        call = _Fields(_CallFields, pointer)
        entry, api, context = _Fields(Entry, call["entry"]), call["api"], call["context"]
        scratch = call["scratch"].offset(entry["common_bytes"])

        def alone_if(condition: Reg) -> None:
            with ir.when(condition):
                mine = own.compare("eq", ir.null).select(scratch, own)
                ir.run(task, captures, mine, ir.constant(0), count)
                ir.leave()

        def on_failure(error: Reg) -> Reg:
            with ir.when(has_failed := error.compare("ne", ir.null)):
                _ask_xla(api, Xla.Api__XLA_FFI_Error_Destroy, error)
            return has_failed

        alone_if((count < least * 2) | (call["threads"] <= 1) | (call["is_sharing"] > 0))
        size, is_from_xla = ir.stack("i64"), api.compare("ne", ir.null)
        size.store(call["threads"])
        with ir.when(is_from_xla):
            asked = _ask_xla(api, Xla.Api__XLA_FFI_ThreadPool_NumThreads, context, size)
            alone_if(on_failure(asked))
        threads = size.load("i64").intrinsic("smin", call["threads"])
        alone_if(threads <= 1)
        is_uneven = (count < threads * _EVEN_ENOUGH) & (count.binary("urem", threads) > 0)
        alone_if(is_uneven & (inner >= threads.intrinsic("smin", count + 1)))
        threads = threads.intrinsic("smin", count.binary("udiv", least))
        sizes = ir.constant(1), ir.constant(ctypes.sizeof(_SharedLoop))
        job = _Fields(_SharedLoop, ir.call("calloc", "ptr", 1, sizes))
        alone_if(job.pointer.compare("eq", ir.null))
        chunk = count.binary("udiv", threads * _CHUNKS_PER_THREAD).intrinsic("smax", least + 3 >> 2)
        job.set(holders=threads, count=count, chunk=chunk, task=task, captures=captures)
        job.set(scratch=scratch, private_bytes=entry["private_bytes"])

        def schedule() -> None:
            request = (context, ir.address("help"), job.pointer)
            with ir.when(on_failure(_ask_xla(api, Xla.Api__XLA_FFI_ThreadPool_Schedule, *request))):
                job.add("holders", -1)

        def post() -> None:
            message = ir.stack("ptr")
            message.store(job.pointer)
            with ir.when(
                ir.call("write", "i64", 1, (process["job_pipe"], message, ir.constant(8))) < 0
            ):
                job.add("holders", -1)
            process.add("posted", 1)

        call.set(is_sharing=ir.constant(1))
        with ir.count(ir.constant(1), threads):
            ir.branch(is_from_xla, schedule, post)
        ir.run("work", job.pointer)
        with ir.while_(lambda: _shared_load(job.address("done")) < count):
            ir.call("sched_yield", "i32", 1, ())
        call.set(is_sharing=ir.constant(0))
        ir.run("release", job.pointer)


def _define_signal_handling(ir: Writer, process: _Fields) -> None:
    """Python only notes a SIGINT until its main thread runs again, which may be inside the kernel.

    So a handler of ours stands in front of Python's. It is put there at each call, because
    `signal.signal` removes it. It numbers the signal before Python hears of it, and a signal stops
    only calls that began at a lower number: never one made in `except KeyboardInterrupt:`, however
    late the thread that confirms it may run.
    """
    with ir.function("on_interrupt", ["i32"]) as (number,):
        message = ir.stack("i64")
        message.store(process.add("signals", 1) + 1)
        ir.run(process["python_handler"], number)
        ir.call("write", "i64", 1, (process["signal_pipe"], message, ir.constant(8)))

    with ir.function("watch_for_interrupts", []):
        # On every supported system the handler is the first field.
        action, number = ir.stack("[64 x i64]"), ir.constant(_SIGINT, "i32")
        ir.call("sigaction", "i32", 1, (number, ir.null, action))
        handler, pythons = action.load("ptr"), process["python_handler"]
        with ir.when(handler.compare("eq", pythons) & pythons.compare("ne", ir.null)):
            action.store(ir.address("on_interrupt"))
            ir.call("sigaction", "i32", 1, (number, action, ir.null))


def _define_run(ir: Writer, processor: Processor, process: _Fields) -> None:
    """Runs an entry on its arrays and scratch, and gives 0 or one of XLA's error codes."""
    with ir.function("run", ["ptr", "i64", *["ptr"] * 4], "i32") as (pointer, *parameters):
        entry, (threads, arrays, scratch, api, context) = _Fields(Entry, pointer), parameters
        call = _Fields(_CallFields, ir.stack(f"[{ctypes.sizeof(_CallFields)} x i8]"))
        call.set(arrays=arrays, scratch=scratch, entry=entry.pointer, share=ir.address("share"))
        call.set(signals_at_start=_shared_load(process.address("signals")))
        call.set(confirmed=process.address("confirmed"), api=api, context=context)
        call.set(threads=threads.intrinsic("smin", entry["threads"]), is_sharing=ir.constant(0))
        call.set(tape_count=ir.constant(0), is_exhausted=ir.constant(0))
        ir.run("watch_for_interrupts")
        entry.add("running", 1)
        code = _shared_load(entry.address("code"), "ptr")
        with ir.when(is_loaded := code.compare("ne", ir.null)):
            mode = _set_float_mode(ir, processor)
            ir.run(code, call.pointer)
            _set_float_mode(ir, processor, mode)
        entry.add("running", -1)
        with ir.count(ir.constant(0), call["tape_count"]) as k:
            ir.run("free", _Fields(_Tape, call["tapes"].offset(k * TAPE_ENTRY_BYTES))["memory"])
        status = (call["is_exhausted"] > 0).select(ir.constant(EXHAUSTED, "i32"), 0)
        status = (
            CallFrame(call.pointer).is_interrupted().select(ir.constant(_CANCELLED, "i32"), status)
        )
        ir.leave(is_loaded.select(status, _NOT_FOUND))


def _define_run_on_memory(ir: Writer) -> None:
    with ir.function("run_on_memory", ["ptr"], "i32", is_public=True) as (pointer,):
        request, allocated = _Fields(Request, pointer), StackSlot(ir.null)
        with ir.when(is_missing := request["scratch"].compare("eq", ir.null)):
            allocated.set(ir.call("malloc", "ptr", 1, [request["scratch_bytes"] + ALIGNMENT]))
            with ir.when(allocated.get().compare("eq", ir.null)):
                ir.leave(ir.constant(EXHAUSTED, "i32"))
        scratch = is_missing.select(allocated.get(), request["scratch"])
        scratch = scratch.offset(-scratch.cast("ptrtoint", "i64") & ALIGNMENT - 1)
        arrays = pointer.offset(ctypes.sizeof(Request))
        arguments = (request["entry"], request["threads"], arrays, scratch, ir.null, ir.null)
        status = ir.call("run", "i32", 1, arguments)
        ir.run("free", allocated.get())
        ir.leave(status)


def _define_handler(ir: Writer, process: _Fields) -> None:
    table = ir.zeros("table", 8 * BUCKETS)
    with ir.function("handler", ["ptr"], "ptr", is_public=True) as (frame,):
        _answer_metadata(ir, frame)
        api = frame.offset(Xla.CallFrame__api).load("ptr")

        def fail_if(condition: Reg, code: int, message: str) -> None:
            with ir.when(condition):
                text = ir.data(message.encode() + b"\0")
                ir.leave(_ask_xla(api, Xla.Api__XLA_FFI_Error_Create, text, ir.constant(code)))

        with ir.when(frame.offset(Xla.CallFrame__stage).load("i32").compare("ne", _EXECUTE)):
            ir.leave(ir.null)
        attribute = frame.offset(Xla.CallFrame__attrs + Xla.Attrs__attrs).load("ptr").load("ptr")
        key = attribute.offset(Xla.Scalar__value).load("ptr").load("i64")
        found = StackSlot(_shared_load(table.offset(key & BUCKETS - 1, "ptr"), "ptr"))
        missing = "This kernel's machine code is not loaded in this process."

        def is_another() -> Reg:
            fail_if(found.get().compare("eq", ir.null), _NOT_FOUND, missing)
            return _Fields(Entry, found.get())["key"].compare("ne", key)

        with ir.while_(is_another):
            found.set(_Fields(Entry, found.get())["next"])
        context = frame.offset(Xla.CallFrame__ctx).load("ptr")
        arguments = (found.get(), process["threads"], *_arrays_of(ir, frame), api, context)
        status = ir.call("run", "i32", 1, arguments)
        fail_if(status.compare("eq", _NOT_FOUND), _NOT_FOUND, missing)
        fail_if(status.compare("eq", _CANCELLED), _CANCELLED, INTERRUPTED)
        fail_if(status.compare("eq", EXHAUSTED), EXHAUSTED, "The kernel ran out of memory.")
        ir.leave(ir.null)


def _answer_metadata(ir: Writer, frame: Reg) -> None:
    """XLA's first call asks only which version of its interface the handler speaks."""
    extension = frame.offset(Xla.CallFrame__extension_start).load("ptr")
    with ir.when(extension.compare("ne", ir.null)):
        is_query = extension.offset(8).load("i32").compare("eq", _METADATA_EXTENSION)
        with ir.when(is_query):
            metadata = extension.offset(Xla.Metadata_Extension__metadata).load("ptr")
            version = metadata.offset(Xla.Metadata__api_version)
            version.store(ir.constant(Xla.Api_Version__minor_version + 4))
            version.offset(8).store(ir.null)
            places = Xla.Api_Version__major_version, Xla.Api_Version__minor_version
            for place, number in zip(places, _API_VERSION, strict=True):
                version.offset(place).store(ir.constant(number, "i32"))
            metadata.offset(Xla.Metadata__traits).store(ir.constant(0, "i32"))
            ir.leave(ir.null)


def _arrays_of(ir: Writer, frame: Reg) -> tuple[Reg, Reg]:
    """The data of the operands and then the results, and that of the last, which is scratch."""
    lists = (
        (Xla.CallFrame__args + Xla.Args__size, Xla.CallFrame__args + Xla.Args__args),
        (Xla.CallFrame__rets + Xla.Rets__size, Xla.CallFrame__rets + Xla.Rets__rets),
    )
    operands, results = (frame.offset(size).load("i64") for size, _ in lists)
    arrays = ir.result("ptr", 1, f"alloca ptr, {operands + results}")
    targets = (arrays, operands), (arrays.offset(operands, "ptr"), results)
    for (_, place), (target, count) in zip(lists, targets, strict=True):
        with ir.count(ir.constant(0), count) as k:
            buffer = frame.offset(place).load("ptr").offset(k, "ptr").load("ptr")
            target.offset(k, "ptr").store(buffer.offset(Xla.Buffer__data).load("ptr"))
    return arrays, arrays.offset(operands + results - 1, "ptr").load("ptr")
