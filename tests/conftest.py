import hypothesis
import pytest

from tests.platforms import (  # noqa: F401
    other_platforms,
    pytest_addoption,
    pytest_configure,
    pytest_runtest_setup,
)
from tests.verified import verify_every_pass

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def verified():
    verify_every_pass()


@pytest.fixture(autouse=True)
def default_options():
    """Tile shapes and options are sticky, and must not reach the next test."""
    import pypto_jax

    pypto_jax.reset_options()


@pytest.fixture(autouse=True)
def own_code():
    """A test that redirects plans must not be given another test's compiled code."""
    from pypto_jax._call.functions import forget_shared_code

    forget_shared_code()
