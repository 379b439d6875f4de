"""Tile shapes and compiler options. None of them changes a computed value."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._ascend.fits import TileSetting
from ..tracing.ir.errors import KernelTypeError, KernelValueError, user_location
from . import portability
from .enums import CompStage, PassConfigKey, RunMode
from .signatures import public, public_methods
from .state import state
from .symbolic import static_int

MAX_TILE_RANK = 5

_DEFAULTS: dict[str, dict[str, Any]] = {
    "runtime": {
        "run_mode": RunMode.NPU,
        "device_sched_mode": 0,
        "stitch_function_max_num": 128,
        "max_workspace_kb": 0,
        "valid_shape_optimize": 0,
        "ready_on_host_tensors": [],
        "device_sched_parallelism": 1,
        "launch_sched_aicpu_num": 7,
        "launch_early_mode": None,
    },
    "host": {
        "compile_stage": CompStage.ALL_COMPLETE,
        "compile_monitor_enable": 1,
        "compile_timeout": 600,
        "compile_timeout_stage": 0,
        "compile_monitor_print_interval": 60,
    },
    "pass": {
        "vec_nbuffer_setting": {},
        "cube_l1_reuse_setting": {},
        "cube_nbuffer_setting": {"DEFAULT": 1},
        "sg_set_scope": -1,
        "auto_mix_partition": 0,
        "sg_set_ooo_scope": -1,
        "ooo_sched_mode": "",
        "sg_set_tunevf_mode": 0,
        "enable_slice": None,
    },
    "codegen": {"support_dynamic_aligned": None, "enable_pmu_trace": False},
    "debug": {"compile_debug_mode": 0, "runtime_debug_mode": 0, "dump_pass_graph": []},
    "verify": {
        "enable_pass_verify": False,
        "pass_verify_save_tensor": False,
        "pass_verify_save_tensor_dir": None,
        "pass_verify_pass_filter": None,
        "pass_verify_error_tol": [1e-3, 1e-3],
    },
    "operation": {"combine_axis": False},
}
_LOOP_KEYWORDS = "start stop step name idx idx_name unroll_list submit_before_loop parallel"
KNOWN = {group: [*keys] for group, keys in _DEFAULTS.items()} | {"loop": _LOOP_KEYWORDS.split()}
PLACES = "places"
BLOCKS = "blocks"  # The findings of the `with options(...)` blocks that are open around a call.


def _install(options: dict[str, dict[Any, Any]]) -> None:
    # The dicts are never changed once installed, so keeping one is enough to restore it.
    state.options = options
    stage = options.get("host", {}).get("compile_stage")
    verify = options.get("verify", {})
    folder = str(verify.get("pass_verify_save_tensor_dir") or "verify_tensors")
    saves_to = folder if verify.get("enable_pass_verify") else None
    ambient = state.ambient._replace(stops_early=stops_early(stage), saves_to=saves_to)
    state.ambient = ambient._replace(
        vec_tile=_tuned(ambient.vec_tile), cube_tile=_tuned(ambient.cube_tile)
    )


def _tuned(setting: tuple[Any, ...]) -> tuple[Any, ...]:
    """A tuned kernel has the group `tile_options`, which gives some lines other sizes."""
    if not isinstance(setting, TileSetting) or setting.line not in state.options.get("tile", ()):
        return setting
    return TileSetting.at(setting.where, state.options["tile"][setting.line])


def stops_early(stage: Any) -> bool:
    return stage not in (None, 0, CompStage.ALL_COMPLETE)


def _update(group: str, keys: Mapping[Any, Any]) -> None:
    given = {key: value for key, value in keys.items() if value is not None}
    _install(state.options | {group: state.options.get(group, {}) | given})


def _set(group: str, keys: Mapping[Any, Any]) -> None:
    """Where the caller sets an option is an option too, so that it is forgotten with it."""
    _update(group, keys)
    places = {(group, str(key)): user_location() for key in keys if group != "tile"}
    state.body.options.update(places) if state.in_kernel else _update(PLACES, places)


def _accessors(group: str) -> tuple[Callable[..., None], Callable[[], dict[str, Any]]]:
    def setter(**keys: Any) -> None:
        _set(group, keys)

    def getter() -> dict[str, Any]:
        return copy.deepcopy(_DEFAULTS[group] | state.options.get(group, {}))

    setter.__name__, getter.__name__ = f"set_{group}_options", f"get_{group}_options"
    setter.__doc__ = f"Store {group} options. Any key is accepted, and None leaves one alone."
    getter.__doc__ = f"The {group} options in force."
    return public(setter), public(getter)


set_runtime_options, get_runtime_options = _accessors("runtime")
set_host_options, get_host_options = _accessors("host")
set_pass_options, get_pass_options = _accessors("pass")
set_codegen_options, get_codegen_options = _accessors("codegen")
set_debug_options, get_debug_options = _accessors("debug")
set_verify_options, get_verify_options = _accessors("verify")
set_operation_options, get_operation_options = _accessors("operation")


@public
def reset_options() -> None:
    """Restore every option, and the tile shapes, to their defaults."""
    state.options, state.ambient, state.goldens = {}, type(state.ambient)(), None


def require_option_groups(groups: Mapping[str, Any]) -> None:
    for keyword, keys in groups.items():
        if not keyword.endswith("_options") or not isinstance(keys, Mapping | None):
            raise KernelTypeError(
                f"`{keyword}={keys!r}` is not a group of options.",
                "Pass dicts, as in `runtime_options={...}`.",
            )


@contextlib.contextmanager
def applied(groups: Mapping[str, Any]) -> Iterator[None]:
    require_option_groups(groups)
    saved = state.options
    try:
        for keyword, keys in groups.items():
            _set(keyword.removesuffix("_options"), keys or {})
        yield
    finally:
        _install(saved)


class _Options:
    """Tells a `with` block from a decorator, which is all that upstream has."""

    def __init__(self, groups: Mapping[str, Any]) -> None:
        self._scope = applied(groups)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._scope(function)

    def __enter__(self) -> None:
        self._scope.__enter__()
        found = portability.options_block()
        state.body.unportable.append(found) if state.in_kernel else _update(BLOCKS, {found: True})

    def __exit__(self, *raised: Any) -> bool | None:
        return self._scope.__exit__(*raised)


@public
def options(**groups: Mapping[str, Any] | None) -> _Options:
    """Apply `pass_options={...}` and the like, as a decorator or in a `with` block."""
    return _Options(groups)


def restore_loop_options(saved: dict[str, dict[str, Any]]) -> None:
    """Pass and operation options last until the end of the loop that set them."""
    _install(state.options | {group: saved.get(group, {}) for group in ("pass", "operation")})


def _tile(sizes: Sequence[Any], what: str) -> tuple[int, ...]:
    tile = tuple(static_int(size, what) for size in sizes)
    if any(size <= 0 for size in tile):
        raise KernelValueError(f"{what} {list(tile)} must be positive.", "Use sizes of 1 or more.")
    return tile


@public
def set_vec_tile_shapes(*sizes: int) -> None:
    """Set the TileShape of later vector ops: one size for each axis of their output."""
    if not 1 <= len(sizes) <= MAX_TILE_RANK:
        raise KernelValueError(
            f"A TileShape has 1 to {MAX_TILE_RANK} sizes, not {len(sizes)}.",
            "Give one size for each axis of the output.",
        )
    setting = TileSetting.at(user_location(), _tile(sizes, "TileShape"))
    state.ambient = state.ambient._replace(vec_tile=_tuned(setting))


@public
def get_vec_tile_shapes() -> list[int]:
    return list(state.ambient.vec_tile)


@public
def set_cube_tile_shapes(
    m: Sequence[int],
    k: Sequence[int],
    n: Sequence[int],
    *flags: bool,
    enable_split_k: bool | None = None,
    enable_multi_data_load: bool | None = None,
) -> None:
    """Set the [L0, L1] tile sizes of later matrix products; `k` may have a third entry.

    A fourth argument is `enable_split_k`. In the dialect of early 2026 that is the fifth, and the
    fourth is `enable_multi_data_load`, a hint about loads into L1.
    """
    is_split_named = enable_split_k is not None
    if len(flags) + is_split_named + (enable_multi_data_load is not None) > 2:
        raise KernelTypeError(
            "set_cube_tile_shapes takes two flags at most.",
            "Call it as set_cube_tile_shapes(m, k, n, enable_split_k=False).",
        )
    if len(flags) > 1 or enable_multi_data_load is not None:
        portability.note(
            "Today's set_cube_tile_shapes has one flag, though that of early 2026 had two.",
            "Keep only `enable_split_k=`.",
        )
    if flags and not is_split_named:
        enable_split_k = flags[-1]
    for name, sizes, lengths in (("m", m, (2,)), ("k", k, (2, 3)), ("n", n, (2,))):
        if not isinstance(sizes, list | tuple) or len(sizes) not in lengths:
            raise KernelValueError(f"`{name}` must be [L0, L1], not {sizes!r}.", "Give two sizes.")
    tiles = _tile(m, "m"), _tile([*k, k[1]][:3], "k"), _tile(n, "n")
    setting = TileSetting.at(user_location(), (*tiles, bool(enable_split_k)))
    state.ambient = state.ambient._replace(cube_tile=_tuned(setting))


@public
def get_cube_tile_shapes() -> list[Any]:
    *tiles, split = state.ambient.cube_tile or ((0, 0), (0, 0, 0), (0, 0), False)
    return [*map(list, tiles), split]


@public_methods
class TileL1Info(NamedTuple):
    tileHin: int = 0
    tileHout: int = 0
    tileWin: int = 0
    tileWout: int = 0
    tileCinFmap: int = 0
    tileCinWeight: int = 0
    tileN: int = 0
    tileBatch: int = 0


@public_methods
class TileL0Info(NamedTuple):
    tileH: int = 0
    tileW: int = 0
    tileK: int = 0
    tileN: int = 0


@public
def set_conv_tile_shapes(tile_l1_info: TileL1Info, tile_l0_info: TileL0Info | None = None) -> None:
    tiles = tile_l1_info, tile_l0_info or TileL0Info(), tile_l0_info is not None
    state.ambient = state.ambient._replace(conv_tile=tiles)


@public
def get_conv_tile_shapes() -> tuple[Any, ...]:
    return state.ambient.conv_tile or (TileL1Info(), TileL0Info(), False)


@public
def set_semantic_label(label: str) -> None:
    _update("labels", {"semantic": label})


@public
def set_matrix_size(size: Sequence[int]) -> None:
    _update("labels", {"matrix_size": size})


@public
def set_global_config(key: str, value: Any) -> None:
    _update("global", {key: value})


@public
def set_pass_config(strategy: str, identifier: str, key: Any, value: Any) -> None:
    _update("pass_config", {(strategy, identifier, key): value})


@public
def get_pass_config(strategy: str, identifier: str, key: Any, default_value: Any) -> Any:
    return state.options.get("pass_config", {}).get((strategy, identifier, key), default_value)


@public
def set_pass_default_config(key: Any, value: Any) -> None:
    _update("pass_config", {key: value})


@public
def get_pass_default_config(key: Any, default_value: Any) -> Any:
    return state.options.get("pass_config", {}).get(key, default_value)


@public
def get_pass_configs(strategy: str, identifier: str) -> types.SimpleNamespace:
    key = PassConfigKey.KEY_DUMP_GRAPH
    dumps = get_pass_config(strategy, identifier, key, get_pass_default_config(key, False))
    flags = "printGraph", "dumpPassTimeCost", "preCheck", "postCheck", "disablePass", "healthCheck"
    return types.SimpleNamespace(dumpGraph=dumps, **dict.fromkeys(flags, False))
