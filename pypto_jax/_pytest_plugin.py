"""`pytest --pypto-jax` runs a test suite that was written for the Ascend toolkit."""

from typing import Any


def pytest_addoption(parser: Any) -> None:
    group = parser.getgroup("pypto_jax")
    group.addoption(
        "--pypto-jax",
        action="store_true",
        help="let tests `import pypto`, `from tbe import tik` and the like",
    )
    group.addoption(
        "--pypto-jax-check",
        action="store_true",
        help="the same, and run every kernel with every check on",
    )
    group.addoption(
        "--pypto-jax-chip",
        metavar="CHIP",
        help="the same, by this chip's rules, and warn of all that would not run on it",
    )


def pytest_load_initial_conftests(early_config: Any) -> None:
    # This early, because a conftest.py may import pypto too.
    options = early_config.known_args_namespace
    checks = options.pypto_jax_check or options.pypto_jax_chip
    if options.pypto_jax or checks:
        import pytest

        import pypto_jax
        from pypto_jax._standins.checked import check_every_call

        pypto_jax.alias_imports()
        try:
            if checks:
                check_every_call(options.pypto_jax_chip)
        except pypto_jax.KernelError as error:
            raise pytest.UsageError(f"{error.cause} {error.fix}") from None
