import pytest
import torch
from transformers import AutoModelForCausalLM

from forkwise.configs.schema import Lora
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.distributed.world import World
from forkwise.rl.lora import add_lora, lora_disabled
from tests.support import plain_model, vocabulary

TAGS = list(vocabulary().tags)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("qwen3", False), ("gpt2", True)])
def test_a_folded_model_reloads_with_the_adapted_ones_logits(tmp_path, family, tied):
    model, base = (plain_model(family, tie_word_embeddings=tied) for _ in range(2))
    copy, ids = InferenceModel(model, World()), torch.tensor([[3, 4, *TAGS, 5]])
    add_lora(model, Lora(rank=2, alpha=3), TAGS)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    with copy.filled(torch.float32, model.device) as plain:
        plain.save_pretrained(tmp_path)
    folded = AutoModelForCausalLM.from_pretrained(tmp_path)

    torch.testing.assert_close(folded(ids).logits, model(ids).logits, atol=1e-4, rtol=0)
    with lora_disabled(model):
        torch.testing.assert_close(model(ids).logits, base(ids).logits)
    for table in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(folded, table)().weight != getattr(base, table)().weight).any(1)
        assert moved.nonzero()[:, 0].tolist() == sorted(TAGS)
