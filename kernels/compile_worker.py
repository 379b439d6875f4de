"""A script that compiles exported functions for a device that is only described.

It runs in a process of its own, since a compiler plugin changes the process that loads it
and may abort it. Arguments: a file of pickled jobs, and a file for the outcomes.
"""

import pickle
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies


def compile_job(devices: Any, blob: bytes, donated: Any, layout: Any) -> dict[str, Any]:
    exported = jax.export.deserialize(bytearray(blob))
    if not (exported.in_avals or exported.out_avals):
        return {}
    sizes, names, partitions = layout
    grid = np.array(devices[: exported.nr_devices]).reshape(sizes)
    mesh = jax.sharding.Mesh(grid, names, (jax.sharding.AxisType.Auto,) * len(names))
    specs = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes)))
        for aval, axes in zip(exported.in_avals, partitions, strict=True)
    ]
    # With no argument to say where it runs, the outputs must.
    placed: Any = {} if specs else {"out_shardings": jax.NamedSharding(mesh, jax.P())}
    function = jax.jit(exported.call, donate_argnums=donated, keep_unused=True, **placed)
    compiled = function.lower(*specs).compile()
    memory: Any = compiled.memory_analysis()
    kinds = ("argument", "output", "alias", "temp")
    sizes = {f"{kind}_bytes": getattr(memory, f"{kind}_size_in_bytes") for kind in kinds}
    return {"text": compiled.as_text(), **sizes}


def main(jobs_file: str, outcomes_file: str) -> None:
    name, platform, options, jobs = pickle.loads(Path(jobs_file).read_bytes())
    devices = topologies.get_topology_desc(name, platform, **options).devices
    with open(outcomes_file, "wb") as outcomes:
        for is_wide, *job in jobs:
            try:
                with jax.enable_x64(is_wide):
                    outcome = compile_job(devices, *job)
            except Exception as error:  # Each compiler raises types of its own.
                outcome = {"error": f"{type(error).__name__}: {error}"}
            pickle.dump(outcome, outcomes)
            outcomes.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
