"""A block's instructions on the device: MLIR and PTX, inlined in the Mosaic GPU kernel.

Pallas's own loads have no mask and take no index tensor, so these are what reach memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, vector
from jaxlib.mlir.dialects import math as mlir_math

from ....tracing.jaxprs.compat import read_only_ref
from ....tracing.jaxprs.dtypes import is_float
from ...grid.registers import BOOL, F32, I32, register_dtype
from .instructions import Addresses, InstructionSet

WARPGROUP = 128
_SHARED_SPACE, _GLOBAL_SPACE = 3, 1
# With a rounding mode of its own, a product is not fused into a sum.
_ROUNDED = {
    "ceil": "cvt.rpi.f32.f32",
    "div": "div.rn.f32",
    "floor": "cvt.rmi.f32.f32",
    "mul": "mul.rn.f32",
    "sqrt": "sqrt.rn.f32",
}
_PRODUCTS = {
    "float16": "m16n8k16.row.col.f32.f16.f16.f32",
    "bfloat16": "m16n8k16.row.col.f32.bf16.bf16.f32",
    "int8": "m16n8k32.row.col.s32.s8.s8.s32",
}
_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f32": "f"}

Registers = list[Any]


def _int(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def _in_memory(dtype: np.dtype) -> Any:
    return _int(8) if dtype == BOOL else utils.dtype_to_ir_type(dtype)


def _asm(text: str, types: Sequence[Any], args: Registers, is_pure: bool = False) -> Registers:
    """`text` names its results, then its arguments, as $0, $1..."""
    outputs = [f"={_CONSTRAINTS[str(kind)]}" for kind in types]
    constraints = ",".join([*outputs, *(_CONSTRAINTS[str(arg.type)] for arg in args)])
    kind = types[0] if types else ir.Type.parse("!llvm.void")
    kind = llvm.StructType.get_literal(list(types)) if len(types) > 1 else kind
    result: Any = llvm.inline_asm(kind, args, text, constraints, has_side_effects=not is_pure)
    if len(types) > 1:
        return [llvm.extractvalue(part, result, [k]) for k, part in enumerate(types)]
    return [result] * len(types)


def _operands(first: int, count: int) -> str:
    return "{" + ", ".join(f"${k}" for k in range(first, first + count)) + "}"


def _element(lanes: Any, k: int) -> Any:
    return vector.extract(lanes, dynamic_position=[], static_position=ir.DenseI64ArrayAttr.get([k]))


def _regrouped(parts: Registers, kind: Any) -> Registers:
    """The same bits, low ones first, as values of another type."""
    old = parts[0].type
    if utils.bitwidth(old) == utils.bitwidth(kind):
        return parts if old == kind else [arith.bitcast(kind, part) for part in parts]
    count = len(parts) * utils.bitwidth(old) // utils.bitwidth(kind)
    lanes = vector.from_elements(ir.VectorType.get((len(parts),), old), parts)
    lanes = vector.bitcast(ir.VectorType.get((count,), kind), lanes)
    return [_element(lanes, k) for k in range(count)]


def _widened(x: Any, dtype: np.dtype) -> Any:
    if dtype == BOOL:
        return arith.cmpi(arith.CmpIPredicate.ne, x, utils.c(0, x.type))
    if dtype.itemsize == 4:
        return x
    if is_float(dtype):
        return arith.extf(ir.F32Type.get(), x)
    return (arith.extui if dtype.kind == "u" else arith.extsi)(_int(32), x)


def _narrowed(x: Any, dtype: np.dtype) -> Any:
    if dtype.itemsize == 4:
        return x
    change = arith.extui if dtype == BOOL else arith.truncf if is_float(dtype) else arith.trunci
    return change(_in_memory(dtype), x)


def _places(at: Addresses, memory: Any, base: Registers) -> tuple[str, Registers]:
    """PTX's name for the memory's space, and the address of each access."""
    pointer = utils.memref_ptr(memory)
    is_shared = llvm.PointerType(pointer.type).address_space == _SHARED_SPACE
    kind = _int(32 if is_shared else 64)
    if not is_shared:
        pointer = llvm.addrspacecast(llvm.PointerType.get(_GLOBAL_SPACE), pointer)
        base = [arith.extsi(kind, place) for place in base]
    start, size = llvm.ptrtoint(kind, pointer), at.dtype.itemsize
    starts = [arith.addi(start, arith.muli(place, utils.c(size, kind))) for place in base]
    return "shared" if is_shared else "global", [
        arith.addi(starts[k % len(starts)], utils.c(offset * size, kind))
        for k, offset in enumerate(at.offsets.tolist())
    ]


def _transfer(at: Addresses) -> tuple[str, Any, int]:
    """The suffix of one load or store, and the type and number of its registers."""
    size = at.run * at.dtype.itemsize
    if size < 4:
        return "b16" if size == 2 else "u8", _int(16), 1
    return "b32" if size == 4 else f"v{size // 4}.b32", _int(32), size // 4


def _layout(count: int) -> Any:
    return plgpu.Layout.WG_STRIDED((count, WARPGROUP), vec_size=1)


def _array(registers: Registers, dtype: np.dtype) -> Any:
    held = np.empty(len(registers), object)
    for k, register in enumerate(registers):
        held[k] = register
    layout = _layout(len(registers)).to_mgpu()
    return mgpu.FragmentedArray(_registers=held, _layout=layout, _is_signed=utils.is_signed(dtype))


def _call(
    emit: Callable[..., Any],
    arrays: Sequence[Any],
    result: Any,
    read: Sequence[Any] = (),
    written: Sequence[Any] = (),
) -> Any:
    layouts = [_layout(len(x)) for x in arrays]
    types = (*(read_only_ref() for _ in read), *(plgpu.RefType() for _ in written), *layouts)
    inlined = plgpu.inline_mgpu(arg_types=types, return_type=result)(lambda _, *args: emit(*args))
    return inlined(*read, *written, *map(plgpu.layout_cast, arrays, layouts))


def _type(count: int, dtype: np.dtype) -> Any:
    return plgpu.ShapeDtypeStruct((count, WARPGROUP), dtype, _layout(count))


def _inline(
    emit: Callable[..., Registers | None],
    arrays: Sequence[Any] = (),
    count: int = 0,
    dtype: np.dtype = I32,
    read: Sequence[Any] = (),
    written: Sequence[Any] = (),
) -> Any:
    """`emit` gets the memories, then a thread's registers of each array; none for a None."""
    memories, is_given = len(read) + len(written), [x is not None for x in arrays]

    def on_registers(*args: Any) -> Any:
        given = ([_element(r, 0) for r in array.registers] for array in args[memories:])
        results = emit(*args[:memories], *(next(given) if flag else [] for flag in is_given))
        if results is None:
            return None
        kind = ir.VectorType.get((1,), results[0].type)
        return _array([vector.broadcast(kind, result) for result in results], dtype)

    present = [x for x in arrays if x is not None]
    return _call(on_registers, present, _type(count, dtype) if count else None, read, written)


class PtxInstructions(InstructionSet):
    """Each warpgroup runs the kernel's body, so an array covers its 128 threads."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads, WARPGROUP)

    def pick(self, arrays: Sequence[Any], order: np.ndarray) -> Any:
        dtype = arrays[0].dtype

        def emit(*held: Any) -> Any:
            registers = [register for array in held for register in array.registers]
            return _array([registers[k] for k in order], dtype)

        return _call(emit, arrays, _type(len(order), dtype))

    def thread(self) -> Any:
        return _inline(lambda: [utils.thread_idx()], count=1)

    def table(self, numbers: np.ndarray) -> Any:
        constants = numbers.astype(I32).tolist()
        return _inline(lambda: [utils.c(n, _int(32)) for n in constants], count=len(constants))

    def scalar(self, x: Any) -> Any:
        is_signed = utils.is_signed(x.dtype)

        def emit(held: Any) -> Any:
            register = _element(held.registers[0], 0)
            return mgpu.FragmentedArray.splat(register, (), is_signed=is_signed)

        return _call(emit, [x], plgpu.ShapeDtypeStruct((), x.dtype, plgpu.Layout.WG_SPLAT(())))

    def carried(self, x: Any) -> Any:
        return plgpu.layout_cast(x, _layout(len(x)))

    def function(self, name: str, *args: Any) -> Any:
        if not any(jnp.ndim(x) for x in args):
            return self.scalar(self.function(name, *(self.spread(x, 1) for x in args)))

        def one(*operands: Any) -> Any:
            if name not in _ROUNDED:
                return getattr(mlir_math, "powf" if name == "pow" else name)(*operands)
            text = f"{_ROUNDED[name]} {_operands(0, 1 + len(operands))[1:-1]};"
            return _asm(text, [operands[0].type], list(operands), is_pure=True)[0]

        return _inline(lambda *lists: list(map(one, *lists)), args, len(args[0]), F32)

    def shuffle(self, x: Any, bit: int) -> Any:
        swap = functools.partial(utils.shfl_bfly, distance=1 << bit)
        return _inline(lambda registers: list(map(swap, registers)), [x], len(x), x.dtype)

    def barrier(self) -> None:
        def emit() -> None:
            gpu.barrier()

        _inline(emit)

    def load(self, at: Addresses) -> Any:
        def emit(memory: Any, base: Registers, mask: Registers) -> Registers:
            (space, places), (suffix, word, words) = _places(at, memory, base), _transfer(at)
            text = f"ld.{space}.{suffix} {_operands(0, words)}, [${words}];"
            if mask:
                zeros = "".join(f"mov.b{word.width} ${k}, 0; " for k in range(words))
                text = f"{zeros}@${words + 1} {text}"
            lanes = []
            for k, place in enumerate(places):
                loaded = _asm(text, [word] * words, [place, *mask[k : k + 1]])
                lanes += _regrouped(loaded, _in_memory(at.dtype))[: at.run]
            return [_widened(lane, at.dtype) for lane in lanes]

        count = len(at.offsets) * at.run
        return _inline(emit, [at.base, at.mask], count, register_dtype(at.dtype), read=[at.memory])

    def store(self, at: Addresses, lanes: Any) -> None:
        def emit(memory: Any, base: Registers, mask: Registers, values: Registers) -> None:
            (space, places), (suffix, word, words) = _places(at, memory, base), _transfer(at)
            text = f"st.{space}.{suffix} [$0], {_operands(1, words)};"
            text = f"@${words + 1} {text}" if mask else text
            for k, place in enumerate(places):
                run = [_narrowed(x, at.dtype) for x in values[k * at.run : (k + 1) * at.run]]
                stored = [arith.extui(word, run[0])] if suffix == "u8" else _regrouped(run, word)
                _asm(text, [], [place, *stored, *mask[k : k + 1]])

        _inline(emit, [at.base, at.mask, lanes], written=[at.memory])

    def copy(self, source: Addresses, target: Addresses) -> None:
        size = source.run * source.dtype.itemsize

        def emit(far: Any, near: Any, *lists: Registers) -> None:
            far_base, is_read, near_base, is_written = lists
            text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
            text = f"@$3 {text}" if is_written else text
            whole, nothing = utils.c(size, _int(32)), utils.c(0, _int(32))
            origins = _places(source, far, far_base)[1]
            for k, place in enumerate(_places(target, near, near_base)[1]):
                read = arith.select(is_read[k], whole, nothing) if is_read else whole
                _asm(text, [], [place, origins[k], read, *is_written[k : k + 1]])

        arrays = [source.base, source.mask, target.base, target.mask]
        _inline(emit, arrays, read=[source.memory], written=[target.memory])

    def wait(self) -> None:
        def emit() -> None:
            _asm("cp.async.wait_all;", [], [])

        _inline(emit)

    def pack(self, x: Any, dtype: np.dtype) -> Any:
        each = 4 // dtype.itemsize

        def emit(registers: Registers) -> Registers:
            narrow = [_narrowed(register, dtype) for register in registers]
            return [_regrouped(narrow[k : k + each], _int(32))[0] for k in range(0, len(x), each)]

        return _inline(emit, [x], len(x) // each)

    def matrices(self, rows: Addresses, transposed: bool) -> Any:
        shape = "m8n8.x4.trans" if transposed else "m8n8.x4"
        text = f"ldmatrix.sync.aligned.{shape}.shared.b16 {_operands(0, 4)}, [$4];"

        def emit(memory: Any, base: Registers) -> Registers:
            places = _places(rows, memory, base)[1]
            return [word for place in places for word in _asm(text, [_int(32)] * 4, [place])]

        return _inline(emit, [rows.base], 4 * len(rows.offsets), read=[rows.memory])

    def multiply(
        self, dtype: np.dtype, sums: Any, a: Any, b: Any, a_words: np.ndarray, b_words: np.ndarray
    ) -> Any:
        operands = ", ".join(map(_operands, (0, 4, 8, 10), (4, 4, 2, 4)))
        text = f"mma.sync.aligned.{_PRODUCTS[dtype.name]} {operands};"

        def emit(totals: Registers, left: Registers, right: Registers) -> Registers:
            results = []
            for k, (four, two) in enumerate(zip(a_words, b_words, strict=True)):
                args = [*(left[j] for j in four), *(right[j] for j in two), *totals[4 * k :][:4]]
                results += _asm(text, [totals[0].type] * 4, args)
            return results

        return _inline(emit, [sums, a, b], len(sums), sums.dtype)


def call(
    step: Callable[..., None],
    steps: int,
    threads: int,
    shared_bytes: int,
    name: str,
    read: Sequence[Any],
    changed: Sequence[Any],
    fresh: Sequence[Any],
) -> list[Any]:
    """Launch `step(instructions, number, shared, *read, *changed, *fresh)`; return the last two."""
    refs = [jax.new_ref(array) for array in changed]

    def body(*given: Any) -> None:
        def scoped(shared: Any = None) -> None:
            memories = (*given[: len(read)], *refs, *given[len(read) :])
            step(PtxInstructions(threads), jax.lax.axis_index("step"), shared, *memories)

        room = [plgpu.SMEM((shared_bytes // 4,), I32)] if shared_bytes else []
        pl.run_scoped(scoped, *room, collective_axes="warpgroup")

    mesh = plgpu.Mesh(
        grid=(steps,),
        grid_names=("step",),
        num_threads=threads // WARPGROUP,
        thread_name="warpgroup",
        kernel_name=name,
    )
    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    # On JAX 0.10, `plgpu.kernel` cannot write to a ref that its body closes over.
    made = pl.kernel(body, out_type=list(fresh), mesh=mesh, compiler_params=params, name=name)(
        *read
    )
    return [*map(jax.freeze, refs), *made]
