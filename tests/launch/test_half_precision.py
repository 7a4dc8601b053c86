"""A base that is stored in half precision: `initial/`, the stages after it, and its export."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from gguf import GGUFReader
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from forkwise.configs.load import load_config
from forkwise.configs.schema import Export
from forkwise.errors import UserError
from forkwise.launch.export import weights as export_weights
from forkwise.launch.export.export import is_exported
from forkwise.launch.inputs.gather import gather_inputs
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.stages.initial import write_initial_model
from forkwise.models import support
from forkwise.models.init import add_tags, new_tokenizer
from forkwise.models.load import load_model
from forkwise.models.metadata import read_metadata
from forkwise.storage import shards
from tests.commands import call
from tests.launch.folders import ONE_MORE, command, contents, copy
from tests.merge.models import rewrite, stored
from tests.support import plain_model


def save_base(folder, model):
    new_tokenizer(["12 add"]).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def initial(base):
    config = load_config("smoke", [f"model.name={base}", "stages.sft.steps=1", "eval.problems=2"])
    (target := base.with_name("initial")).mkdir()
    write_initial_model(config, gather_inputs(config, {}, frozenset()), target)
    return target


@pytest.mark.parametrize(
    ("family", "changes", "dtype"),
    [
        ("llama", {"tie_word_embeddings": True}, torch.bfloat16),
        ("llama", {"vocab_size": 105}, torch.float16),  # with no spare rows for the tags
        ("gemma2", {}, torch.bfloat16),
        ("gpt2", {}, torch.bfloat16),
        ("gpt_neox", {"intermediate_size": 48}, torch.bfloat16),  # renamed on loading
        ("mixtral", {"intermediate_size": 48, "num_key_value_heads": 2}, torch.bfloat16),  # fused
    ],
)
def test_the_initial_model_is_the_base_in_its_own_dtype(tmp_path, family, changes, dtype):
    base = save_base(tmp_path / "base", plain_model(family, **changes).to(dtype))
    before = contents(base)
    written = initial(base)
    expected, vocabulary = load_model(base)
    add_tags(expected, vocabulary.tokenizer)
    assert stored(written).keys() == stored(base).keys()
    assert {tensor.dtype for tensor in stored(written).values()} == {dtype}
    found = AutoModelForCausalLM.from_pretrained(written)
    assert_close(found.state_dict(), expected.to(dtype).state_dict(), rtol=0, atol=0)
    assert f"torch.{read_metadata(written).base_dtype}" == str(dtype)
    assert contents(base) == before  # though the tags' rows were written into its mapped pages


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bin_file_keeps_its_dtype_whatever_its_config_says(tmp_path, dtype):
    base = save_base(tmp_path / "base", model := plain_model("llama").half())
    (base / "model.safetensors").unlink()
    torch.save(plain_model("llama").to(dtype).state_dict(), base / "pytorch_model.bin")
    name = "model.layers.0.mlp.up_proj.weight"
    expected = plain_model("llama").to(dtype).get_parameter(name)
    assert model.dtype != dtype
    assert_close(stored(initial(base))[name], expected, rtol=0, atol=0)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
def test_the_weights_of_a_base_are_never_copied_into_memory(tmp_path, monkeypatch):
    base, unmapped = save_base(tmp_path / "base", plain_model("llama").bfloat16()), []

    def saving(folder, model, *_):
        lines = Path("/proc/self/maps").read_text().splitlines()
        spans = [re.match(r"(\w+)-(\w+)", line) for line in lines if str(base) in line]
        mapped = [range(int(span[1], 16), int(span[2], 16)) for span in spans]
        unmapped.append(
            [p for p in model.parameters() if all(p.data_ptr() not in m for m in mapped)]
        )

    monkeypatch.setattr("forkwise.launch.stages.initial.save_model", saving)
    initial(base)
    assert unmapped == [[]]


def test_a_missing_tensor_is_still_refused(tmp_path):
    base = save_base(tmp_path / "base", plain_model("llama").bfloat16())
    rewrite(base, {name: t for name, t in stored(base).items() if name != "model.norm.weight"})
    with pytest.raises(UserError, match=r"missing .* model\.norm\.weight"):
        initial(base)


def test_a_base_with_an_adapter_beside_it_is_told_how_to_fold_it(tmp_path):
    base = save_base(tmp_path / "base", model := plain_model("llama").bfloat16())
    get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(base)
    with pytest.raises(UserError, match="forkwise merge BASE ADAPTER"):
        initial(base)


def test_the_proof_of_tree_attention_can_still_fail(tmp_path, monkeypatch):
    def slightly_off(model, use=support.use_tree_attention):
        use(model)
        model.model.layers[0].self_attn.scaling *= 1.005

    monkeypatch.setattr(support, "use_tree_attention", slightly_off)
    with pytest.raises(UserError, match="differs from a plain forward pass"):
        initial(save_base(tmp_path / "base", plain_model("llama").bfloat16()))


@pytest.fixture(scope="module")
def trained(smoke, tmp_path_factory):
    """A finished run whose base is a trained model in bfloat16, and the settings that made it."""
    base = shutil.copytree(smoke / "model", tmp_path_factory.mktemp("half") / "base")
    AutoModelForCausalLM.from_pretrained(smoke / "model").bfloat16().save_pretrained(base)
    settings = [f"model.name={base}", "eval.problems=8", "stages.sft.learning_rate=1e-6"]
    assert call(*command(base.with_name("run"), *settings)) == 0
    return base.with_name("run"), settings


@pytest.fixture
def half(trained, tmp_path):
    return copy(trained[0], tmp_path / "run")


def dtypes(model):
    """The dtypes of the weights, and the one that the config names."""
    found = {str(tensor.dtype).removeprefix("torch.") for tensor in stored(model).values()}
    return found | {json.loads((model / "config.json").read_text())["dtype"]}


def test_a_small_update_survives_the_run_and_the_export_is_rounded(half, forkwise, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    assert dtypes(half / "initial") == {"bfloat16"}
    assert dtypes(half / "stages/sft-merged/model") == dtypes(half / "model") == {"float32"}
    name = "model.layers.0.mlp.up_proj.weight"
    update = stored(half / "stages/sft-merged/model")[name] - stored(half / "initial")[name]
    assert 5e-7 < update.abs().median() < 4e-6

    result = forkwise("export", half)
    assert (result.code, "reloaded in bfloat16" in result.err) == (0, True), result.err
    assert dtypes(half / "export") == {"bfloat16"}
    assert len(list(half.glob("export/*.safetensors"))) > 2
    rounded = AutoModelForCausalLM.from_pretrained(half / "model").bfloat16().state_dict()
    found = AutoModelForCausalLM.from_pretrained(half / "export").state_dict()
    assert_close(found, rounded, rtol=0, atol=0)

    assert forkwise("export", half, "--dtype", "float32").code == 0
    assert dtypes(half / "export") == {"float32"}
    assert_close(stored(half / "export"), stored(half / "model"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_model_that_is_trained_further_remembers_its_bases_dtype(half, tmp_path, forkwise):
    again = tmp_path / "again"
    assert forkwise(*command(again, f"model.name={half / 'model'}")).code == 0
    assert_close(stored(again / "initial"), stored(half / "model"), rtol=0, atol=0)
    assert forkwise("export", again).code == 0
    assert dtypes(again / "export") == {"bfloat16"}


def test_a_rounded_export_is_current_until_the_model_changes(half, trained, forkwise):
    folder = RunFolder(half)
    assert not is_exported(folder, Export())
    assert forkwise("export", half).code == 0
    assert is_exported(folder, Export())
    assert not is_exported(folder, Export(dtype="float32"))
    assert not is_exported(folder, Export(dtype="float16"))
    assert forkwise(*command(half, *trained[1], ONE_MORE)).code == 0
    assert not is_exported(folder, Export())


def test_the_check_reads_the_rounded_weights(half, forkwise, monkeypatch):
    def spoiled(tensors, folder):
        shards.write_weights(((n, -t if "down_proj" in n else t) for n, t in tensors), folder)

    monkeypatch.setattr(export_weights, "write_weights", spoiled)
    result = forkwise("export", half)
    assert (result.code, "in bfloat16, it would not choose" in result.err) == (2, True)
    assert not (half / "export").exists()


def test_gguf_has_the_exports_matrices_and_float32_norms(half, forkwise):
    assert forkwise("export", half, "--gguf").code == 0
    tensors = {tensor.name: tensor for tensor in GGUFReader(half / "export/model.gguf").tensors}
    kinds = {(len(tensor.shape), tensor.tensor_type.name) for tensor in tensors.values()}
    assert kinds == {(2, "BF16"), (1, "F32")}
    found = torch.tensor(tensors["blk.1.ffn_up.weight"].data).view(torch.bfloat16)
    assert torch.equal(found, stored(half / "export")["model.layers.1.mlp.up_proj.weight"])


def test_rounding_keeps_what_transformers_keeps_in_float32_and_refuses_overflow(tmp_path):
    shape = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    model = plain_model("glm4_moe", num_key_value_heads=2, intermediate_size=48, **shape)
    model.save_pretrained(source := tmp_path / "model")
    (target := tmp_path / "export").mkdir()
    shutil.copy(source / "config.json", target)
    export_weights.write_rounded(source, target, "bfloat16")
    theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    theirs.save_pretrained(tmp_path / "theirs")
    assert dtypes(target) == {"bfloat16", "float32"}
    assert_close(stored(target), stored(tmp_path / "theirs"), rtol=0, atol=0)

    rewrite(source, stored(source) | {"model.norm.weight": torch.full((32,), 1e5)})
    with pytest.raises(UserError, match=r"model\.norm\.weight overflows float16"):
        export_weights.write_rounded(source, target, "float16")
