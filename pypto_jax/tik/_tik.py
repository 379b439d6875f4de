"""Tik: the object that a program records itself on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._ascend.chips import Dprofile
from ..tracing.ir.errors import KernelError, KernelTypeError, KernelValueError, user_location
from ..tracing.ir.scalars import INT32_MAX
from ._instructions.printing import debug_print
from ._kernel import TikKernel, build
from ._methods import Instructions
from ._record import addresses, scalar, tensor
from ._record.allocation import checked_name, declare_tensor
from ._record.builder import Builder, Reach, size_term
from ._record.expr import Expr, Number, Whole, dtype_name, is_same, term_of, whole
from ._tree import Command, Jump, Loop, Variable, mentioned, written

MAX_BLOCKS, MAX_THREADS = 65535, 4
Output = tensor.Tensor | addresses.TensorAddrList
Input = Output | scalar.InputScalar


class Tik(Instructions):
    """Records one kernel. Each instruction of the language is a method."""

    def __init__(
        self, profiling: Dprofile | None = None, disable_debug: bool = True, err_msg_level: int = 0
    ) -> None:
        if profiling is not None and not isinstance(profiling, Dprofile):
            raise KernelTypeError(f"profiling must be a tik.Dprofile or None, not {profiling!r}.")
        self.d_profiling = profiling or Dprofile()
        self._builder = Builder(self.d_profiling)
        self._kernel: TikKernel | None = None
        self.tikdb = Tikdb(self)

    def Tensor(
        self,
        dtype: str,
        shape: Sequence[Whole],
        scope: str,
        name: str,
        enable_buffer_reuse: bool = False,
        is_workspace: bool = False,
        is_atomic_add: bool = False,
        max_mem_size: int | None = None,
        init_value: None = None,
    ) -> tensor.Tensor:
        """Declare a tensor, which lives until the enclosing TIK scope ends."""
        return declare_tensor(
            self._for("Tensor"),
            *(dtype, shape, scope, name, max_mem_size, init_value),
            enable_buffer_reuse=enable_buffer_reuse,
            is_workspace=is_workspace,
            is_atomic_add=is_atomic_add,
        )

    def TensorAddrList(self, size: int, scope: str, name: str) -> addresses.TensorAddrList:
        """Declare `size` GM addresses. As a kernel's argument, it takes a list of arrays."""
        return addresses.TensorAddrList(self.Tensor("int64", (size,), scope, name))

    def Scalar(
        self, dtype: str = "int64", name: str = "reg_buf", init_value: Number | None = None
    ) -> scalar.Scalar:
        """Declare a mutable register, scoped like a tensor."""
        return scalar.declare_scalar(self._for("Scalar"), dtype, name, init_value)

    def ScalarArray(
        self,
        dtype: str = "int64",
        length: int = 1,
        name: str = "reg_buf",
        init_value: Number | Sequence[Number] | None = None,
    ) -> scalar.ScalarArray:
        """Declare `length` Scalars, which a run-time index can choose among."""
        return scalar.ScalarArray(self._for("ScalarArray"), dtype, length, name, init_value)

    def InputScalar(self, dtype: str = "int64", name: str = "input_scalar") -> scalar.InputScalar:
        """Declare a read-only argument, to be listed in BuildCCE's `inputs` or `flowtable`."""
        builder = self._builder
        variable = Variable(checked_name(name), dtype_name(dtype), builder.frames[0].lifetime)
        builder.input_scalars.append(variable)
        return scalar.InputScalar(builder, variable, variable.dtype, name)

    @contextlib.contextmanager
    def new_stmt_scope(self, disable_sync: bool = False) -> Iterator[None]:
        """Bound the lives of the tensors and Scalars declared inside."""
        builder = self._builder
        builder.frame.otherwise = None
        with builder.scope(Reach.ALWAYS, builder.frame.nodes):
            yield

    def new_scope(self) -> contextlib.AbstractContextManager[None]:
        """`new_stmt_scope`, under another name."""
        return self.new_stmt_scope()

    @contextlib.contextmanager
    def for_range(
        self,
        begint: Whole,
        endt: Whole,
        name: str = "i",
        thread_num: int = 1,
        thread_type: str = "whole",
        block_num: Whole = 1,
        dtype: str = "int32",
        for_type: str = "serial",
        *,
        subblock_num: int = 0,
        sub_dtype: str = "int32",
        enable_subblk: bool = False,
    ) -> Iterator[Expr]:
        """A loop over `[begint, endt)`. With `block_num` above 1, each pass is one core's work."""
        builder, where = self._for("for_range"), user_location()
        start, stop = whole(begint, "for_range: begint"), whole(endt, "for_range: endt")
        for role, bound in (("begint", start), ("endt", stop)):
            builder.parameter(role, bound, 0 if role == "begint" else -INT32_MAX, INT32_MAX)
        copies = max(builder.fixed("thread_num", thread_num, 0, MAX_THREADS), 1)
        if subblock_num or enable_subblk:
            raise builder.error("no description of sub-blocks is published.", "Use block_num.")
        is_cores = _is_core_loop(builder, start, stop, block_num, copies)
        variable = Variable(checked_name(name), builder.choice("dtype", dtype, ("int32", "int64")))
        reach = Reach.MAYBE
        if isinstance(start, int) and isinstance(stop, int):
            variable.values = range(start, stop)
            reach = Reach.ALWAYS if variable.values else Reach.NEVER
        bounds = term_of(start), size_term(stop)
        builder.require_usable(bounds)
        body: list[Command] = []
        with builder.scope(reach, body, copies, "cores" if is_cores else "serial") as frame:
            variable.lifetime = frame.lifetime
            yield Expr(variable, dtype)
        if isinstance(stop, Expr):
            read = [state for state in mentioned(stop._term) if isinstance(state, Variable)]
            for state in set(read).intersection(written(tuple(body))):
                raise KernelError(
                    f"The body of this for_range changes {state.name}, which its endt depends on.",
                    "Copy the bound into another Scalar first, or leave early with tik_break.",
                    where,
                )
        builder.append(
            Loop(where, variable, *bounds, tuple(body), "cores" if is_cores else "serial")
        )

    def if_scope(self, cond: Number) -> contextlib.AbstractContextManager[None]:
        """Statements that run if `cond` holds."""
        return self._for("if_scope").when(cond)

    def elif_scope(self, cond: Number) -> contextlib.AbstractContextManager[None]:
        """Statements that run if no earlier arm did, and `cond` holds."""
        return self._for("elif_scope").when(cond, follows=True)

    def else_scope(self) -> contextlib.AbstractContextManager[None]:
        """Statements that run if no earlier arm did."""
        return self._for("else_scope").when(True, follows=True, is_last=True)

    def _jump(self, kind: Any) -> None:
        builder = self._for(f"tik_{kind}")
        if kind != "return" and not builder.frame.loops:
            raise builder.error("there is no for_range around it.")
        builder.add(Jump(user_location(), kind))
        for frame in builder.frames:
            if kind == "return" or len(frame.loops) == len(builder.frame.loops):
                frame.reach = min(frame.reach, Reach.MAYBE)

    def tik_break(self) -> None:
        """Leave the innermost for_range."""
        self._jump("break")

    def tik_continue(self) -> None:
        """Start the next pass of the innermost for_range."""
        self._jump("continue")

    def tik_return(self) -> None:
        """End this core's program."""
        self._jump("return")

    def BuildCCE(
        self,
        kernel_name: str,
        inputs: Input | Sequence[Input],
        outputs: Output | Sequence[Output],
        output_files_path: str | None = None,
        enable_l2: bool = False,
        config: dict[str, Any] | None = None,
        flowtable: Input | Sequence[Input] | None = None,
        evaluates: Mapping[scalar.Scalar, float] | None = None,
        extend_params: dict[str, Any] | None = None,
    ) -> TikKernel:
        """Close the kernel, and return it as a function of arrays. No file is written."""
        self._kernel = build(
            self._for("BuildCCE"), kernel_name, inputs, flowtable, outputs, evaluates
        )
        return self._kernel

    @property
    def kernel(self) -> TikKernel:
        """What BuildCCE returned."""
        if self._kernel is None:
            raise KernelError("This Tik object has no kernel yet.", "Call BuildCCE first.")
        return self._kernel


def _is_core_loop(builder: Builder, start: Any, stop: Any, block_num: Any, copies: int) -> bool:
    blocks = whole(block_num, "for_range: block_num")
    builder.parameter("block_num", blocks, 1, MAX_BLOCKS)
    if is_same(blocks, 1):
        return False
    are_immediates = isinstance(stop, int) and isinstance(blocks, int)
    if (isinstance(start, int) and start) or (are_immediates and stop != blocks):
        raise builder.error(f"with block_num={blocks}, the range must be from 0 to {blocks}.")
    if copies > 1:
        raise builder.error(
            "one loop cannot have both block_num and thread_num.",
            "Put thread_num on an inner loop.",
        )
    if "cores" in builder.frame.loops:
        raise KernelValueError("for_range: a block_num loop cannot be inside another.")
    return True


class Tikdb:
    """Runs the kernel on NumPy arrays, and prints from inside it."""

    def __init__(self, tik: Tik) -> None:
        self._tik = tik

    def start_debug(
        self, feed_dict: Mapping[str, Any], interactive: bool = False
    ) -> list[np.ndarray[Any, Any]]:
        """The outputs, for inputs given by name. There is no prompt: it runs straight through.

        The run is checked, and what that finds is given as warnings.
        An input that the kernel writes is changed in the NumPy array that was fed.
        An entry under an output's name gives that output's size and first contents, and one under
        a workspace's name gives its size.
        """
        return self._tik.kernel._run_feed(feed_dict)

    def debug_print(self, text: str) -> None:
        """When the run gets here, print `text`: a Python expression of the program's names."""
        debug_print(self._tik._for("debug_print"), text)
