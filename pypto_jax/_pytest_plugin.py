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


def pytest_load_initial_conftests(early_config: Any) -> None:
    # This early, because a conftest.py may import pypto too.
    options = early_config.known_args_namespace
    if options.pypto_jax or options.pypto_jax_check:
        import pypto_jax
        from pypto_jax._call import checking

        pypto_jax.alias_imports()
        checking.checks_every_call = options.pypto_jax_check
