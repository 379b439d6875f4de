"""Helpers that tests of several folders share."""

import inspect
import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

ROOT = pathlib.Path(__file__).parent.parent


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def equations(jaxpr):
    """Every equation of a jaxpr, nested ones too."""
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def temporary_bytes(function, *args, donate=(0,)):
    compiled = jax.jit(function, donate_argnums=donate).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def line_of(function, text):
    """The number of the first line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    return first + next(k for k, line in enumerate(lines) if text in line)


def python(*args, cwd=ROOT, **environment):
    """Run a fresh interpreter that can import this checkout."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"} | environment
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
