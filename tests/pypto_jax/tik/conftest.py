import pytest

from pypto_jax import tik


@pytest.fixture(autouse=True)
def default_chip():
    yield
    tik.set_current_compile_soc_info("Ascend310")


@pytest.fixture
def t():
    return tik.Tik()
