"""The examples of PyPTO's operation reference give the values printed there."""

import json
import operator
import pathlib

import numpy as np
import pytest

import pypto_jax as pypto
from tests.pypto_jax.ops.harness import tensor

CASES = json.loads(pathlib.Path(__file__).with_name("documented_values.json").read_text())["cases"]


def decode(item):
    if isinstance(item, list):
        return [decode(part) for part in item]
    if not isinstance(item, dict):
        return float(item) if item in ("inf", "-inf", "nan") else item
    if "enum" in item:
        return operator.attrgetter(item["enum"])(pypto)
    dtype = getattr(pypto, item["dtype"]).dtype
    return tensor(decode(item["tensor"]), dtype, item.get("valid_shape"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_documented_value(case):
    args, kwargs = decode(case["args"]), {k: decode(v) for k, v in case["kwargs"].items()}
    results = getattr(pypto, case["op"])(*args, **kwargs)
    if case["result"] != "return":
        results = args[int(case["result"].removeprefix("arg"))]
    results = results if isinstance(results, tuple) else (results,)
    for result, expected in zip(results, case["expect"], strict=True):
        assert result.dtype == getattr(pypto, expected["dtype"])
        got, want = np.array(result, float), np.array(decode(expected["tensor"]), float)
        np.testing.assert_allclose(got, want, rtol=0, atol=case["tol"], strict=True)
