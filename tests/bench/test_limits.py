import pytest
import torch

from forkwise.bench.limits import Limits
from tests.support import plain_model


@pytest.mark.parametrize("tied", [False, True])
def test_a_step_reads_the_layers_and_the_head_but_no_embedding(tied):
    model = plain_model("llama", tie_word_embeddings=tied)
    layer = 2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32 + 2 * 32
    weights = 2 * layer + 32 + 128 * 32
    limits = Limits(bandwidth=4 * weights, matmul=2 * 8 * weights)  # a second for a step of 8
    assert [limits.tokens_a_second(model, width) for width in (1, 8, 16)] == [1, 8, 8]
    assert limits.tokens_a_second(model.to(torch.bfloat16), 1) == 2
