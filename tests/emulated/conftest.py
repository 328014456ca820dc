import pytest

from harness.execute import arms

from . import library
from .test_decode_kernels import Emulator


@pytest.fixture(scope="session")
def products_library(cpu_build, tmp_path_factory):
    return library.build(cpu_build, tmp_path_factory.mktemp("emulated"), 32, library.MATVEC, "EMULATED_SM90")


@pytest.fixture
def emulate(cpu_build, products_library, tmp_path):
    """Makes an emulated Hopper that has every pass but attention's."""

    def with_variables(**variables):
        log = tmp_path / "launches"
        variables |= {"LD_PRELOAD": str(products_library), "EMULATED_LAUNCHES": str(log)}
        return Emulator(arms.Arm(arms.PATCHED, cpu_build, variables), 32, log)

    return with_variables
