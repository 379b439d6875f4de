"""Stand-ins for the modules that TIK operators import beside `tik`."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from . import acl, adapter, checks, platform, registry, schedule

_TIK = f"{__name__.partition('.')[0]}.tik"
_EMPTY = ()

# For each name: one of our modules by its full name, or the modules whose `__all__` it offers.
MODULES: dict[str, str | tuple[ModuleType, ...]] = {
    "tbe": _EMPTY,
    "tbe.tik": _TIK,
    "tbe.tvm": (schedule,),
    "tbe.dsl": _EMPTY,
    "tbe.common": _EMPTY,
    "tbe.common.context": (registry,),
    "tbe.common.context.op_context": (registry,),
    "tbe.common.platform": (platform,),
    "tbe.common.platform.platform_info": (platform,),
    "tbe.common.register": (registry,),
    "tbe.common.utils": (checks,),
    "tbe.common.utils.para_check": (checks,),
    "tbe.common.utils.shape_util": (checks,),
    "te": _EMPTY,
    "te.tik": _TIK,
    "te.tvm": (schedule,),
    "te.lang": _EMPTY,
    "te.lang.cce": _EMPTY,
    "te.lang.dynamic": _EMPTY,
    "te.op": (registry,),
    "te.platform": (platform,),
    "te.platform.cce_build": (schedule,),
    "te.platform.cce_conf": (platform,),
    "te.platform.cce_intrin": (platform,),
    "te.platform.cce_params": (platform,),
    "te.platform.fusion_manager": (registry,),
    "te.platform.insn_cmd": (schedule,),
    "te.utils": _EMPTY,
    "te.utils.check_para": (checks,),
    "te.utils.op_utils": (checks,),
    "te.utils.para_check": (checks,),
    "te.utils.shape_util": (checks,),
    "te.utils.error_manager": _EMPTY,
    "te.utils.error_manager.error_manager_vector": f"{__name__}.errors",
    "topi": _EMPTY,
    "topi.generic": _EMPTY,
    "topi.cce": _EMPTY,
    "topi.cce.util": (checks, platform),
    "tvm": (schedule,),
    "mindspore": _EMPTY,
    "mindspore.ops": _EMPTY,
    "mindspore.ops.op_info_register": (registry,),
    "acl": (acl,),
    "impl": _EMPTY,
    "impl.util": _EMPTY,
    "impl.util.platform_adapter": (adapter,),
}


def fill(module: ModuleType, sources: tuple[ModuleType, ...]) -> None:
    names = {name: getattr(source, name) for source in sources for name in source.__all__}

    def submodule(name: str) -> Any:
        if f"{module.__name__}.{name}" not in MODULES:
            raise AttributeError(
                f"pypto_jax's stand-in for {module.__name__} has no {name!r}. It holds only what "
                "TIK operators need."
            )
        return importlib.import_module(f"{module.__name__}.{name}")

    vars(module).update(names, __all__=[*names], __getattr__=submodule)
