"""`bench peer`. The tests that run llama.cpp need `make peer`."""

from importlib.util import find_spec
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from forkwise import UserError
from forkwise.bench import llama

needs_peer = pytest.mark.skipif(not find_spec("llama_cpp"), reason="`make peer` has not run")
PEER = "bench", "peer", "--json", "--model", "tiny", "--repeats", 1


@pytest.mark.parametrize(
    ("processor", "built", "lacking"),
    [
        ("avx2 fma3 f16c", "SSE3 = 1 | OPENMP = 1", "AVX2, FMA, F16C"),
        ("avx2 avx512_f", "AVX2 = 1 | AVX512_VNNI = 1 | AVX512 = 0", "AVX512"),
        ("neon dot", "NEON = 1", "DOTPROD"),
        ("avx2 fma3", "AVX2 = 1 | FMA = 1", None),
    ],
)
def test_a_build_without_the_processors_instructions_is_refused(
    monkeypatch, processor, built, lacking
):
    api = SimpleNamespace(llama_print_system_info=f"CPU : {built} | ".encode)
    monkeypatch.setattr(llama, "_api", lambda: api)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(processor.split(), 1))
    if lacking:
        with pytest.raises(UserError, match=f"without {lacking}, which.*make peer"):
            llama.check_build()
    else:
        llama.check_build()


def test_without_llama_cpp_the_message_says_how_to_build_it(forkwise, monkeypatch):
    monkeypatch.setattr("forkwise.cli.bench.find_spec", lambda _: None)
    result = forkwise(*PEER)
    assert result.code == 2
    assert "GGML_NATIVE=ON" in result.err


@pytest.mark.slow
@needs_peer
def test_there_is_a_ratio_for_each_dtype_and_width_and_for_nothing_else(forkwise):
    (results,) = forkwise(*PEER).rows()
    details = results["peer"]["details"]
    pairs = [f"{dtype}_{n}" for dtype, n in product(["float32", "bfloat16"], [1, 4, 8, 16])]
    assert [key for key in details if key.startswith("ratio")] == [f"ratio_{p}" for p in pairs]
    for pair in pairs:
        assert details[f"ratio_{pair}"] == details[f"forkwise_{pair}"] / details[f"llama_{pair}"]


@pytest.mark.slow
@needs_peer
def test_a_peer_whose_threads_do_not_see_the_prompt_gets_no_figure(forkwise, monkeypatch):
    monkeypatch.setattr(llama._api(), "llama_memory_seq_cp", lambda *_: None)
    result = forkwise(*PEER)
    assert (result.code, result.out) == (1, "")
    assert "forkwise and its baseline differ" in result.err
