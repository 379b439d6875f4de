"""`pytest --pypto-jax` runs a test suite that was written for the Ascend toolkit."""

from typing import Any


def pytest_addoption(parser: Any) -> None:
    parser.getgroup("pypto_jax").addoption(
        "--pypto-jax",
        action="store_true",
        help="let tests `import pypto`, `from tbe import tik` and the like",
    )


def pytest_load_initial_conftests(early_config: Any) -> None:
    # This early, because a conftest.py may import pypto too.
    if early_config.known_args_namespace.pypto_jax:
        import pypto_jax

        pypto_jax.alias_imports()
