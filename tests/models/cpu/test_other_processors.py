"""The kernels as other compilers build them, and on an emulated ARM processor."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.models.cpu.conftest import CSRC

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="no AVX2"),
]

ARM = ["qemu-aarch64"]


def logits(folder, compiler, kernels, emulator=()):
    if missing := [tool for tool in (compiler[0], *emulator) if not shutil.which(tool)]:
        pytest.skip(f"no {missing[0]}")
    source, program = Path(__file__).with_name("random_model.c"), folder / "program"
    flags = "-O3", "-ffp-contract=fast", "-pthread", f'-DKERNELS="{CSRC / kernels}"'
    subprocess.run([*compiler, *flags, source, "-o", program, "-lm"], check=True)
    printed = subprocess.run([*emulator, program], check=True, capture_output=True, timeout=60)
    return torch.tensor([float(value) for value in printed.stdout.split()])


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The build that the other tests check against transformers."""
    values = logits(tmp_path_factory.mktemp("avx2"), ["gcc"], "avx2.c")
    assert len(values) == 300
    assert values.std() > 0.5
    return values


@pytest.mark.parametrize(
    ("compiler", "kernels", "emulator"),
    [
        (["aarch64-linux-gnu-gcc", "-static"], "neon.c", ARM),
        (["clang", "--target=aarch64-linux-gnu", "-static"], "neon.c", ARM),
        (["clang"], "avx2.c", []),
        (["gcc", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover"], "avx2.c", []),
    ],
    ids=["gcc for ARM", "clang for ARM", "clang", "sanitizers"],
)
def test_another_build_gives_the_same_logits(
    expected, tmp_path, monkeypatch, compiler, kernels, emulator
):
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    actual = logits(tmp_path, compiler, kernels, emulator)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
