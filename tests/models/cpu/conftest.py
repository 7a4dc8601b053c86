import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch

from forkwise.models.cpu import library

CSRC = Path(library.__file__).with_name("csrc")


@pytest.fixture(autouse=True, scope="module")
def three_threads():
    """The kernels share their work among threads, and the test run gives each process one."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "_WORTH_A_THREAD", 1)
        yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    """Build the kernels with another instruction set's registers, out of this machine's."""

    @cache
    def build(name, lanes):
        path = tmp_path_factory.mktemp("kernels") / f"{name}.so"
        flags = "-O1", "-w", "-shared", "-fPIC", f"-I{CSRC}", f"-DLANES={lanes}", f"-DSET={name}"
        source = Path(__file__).with_name("emulated.c")
        subprocess.run(["cc", *flags, source, "-o", path, "-lm"], check=True)
        return library.Library(str(path), (name,))

    return build


@pytest.fixture(
    scope="module",
    params=[
        None,
        pytest.param(("avx512", 16), marks=pytest.mark.slow),
        pytest.param(("neon", 4), marks=pytest.mark.slow),
    ],
    ids=["installed", "16 lanes", "4 lanes"],
)
def each_library(request, emulated):
    if library.native is None or not shutil.which("cc"):
        pytest.skip("the kernels are not built")
    with pytest.MonkeyPatch.context() as patch:
        if request.param:
            patch.setattr(library, "native", emulated(*request.param))
        yield
