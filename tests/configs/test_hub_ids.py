import pytest

from forkwise.configs.hub_ids import DatasetId, parse_dataset_id, split_revision
from forkwise.errors import UserError
from forkwise.models.files import check_model_name


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("Qwen/Qwen3-8B", ("Qwen/Qwen3-8B", "main")),
        ("Qwen/Qwen3-8B@b968826", ("Qwen/Qwen3-8B", "b968826")),
        ("gpt2@refs/pr/1", ("gpt2", "refs/pr/1")),
    ],
)
def test_a_model_may_have_a_revision(name, parts):
    check_model_name(name)
    assert split_revision(name) == parts


def test_a_folder_keeps_the_at_sign_in_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/step@100").mkdir(parents=True)
    assert split_revision("models/step@100")[0] == "models/step@100"
    with pytest.raises(UserError, match="models/step@200: no such model folder"):
        check_model_name("models/step@200")


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("a/b:test", DatasetId("a/b", split="test")),
        ("a/b@v1.0", DatasetId("a/b", "v1.0")),
        ("a/b@refs/pr/1:main:test[:5%]", DatasetId("a/b", "refs/pr/1", "main", "test[:5%]")),
        ("a/b@", None),
        ("a/b:test@v1", None),
    ],
)
def test_a_datasets_revision_comes_before_its_config_and_split(source, found):
    assert parse_dataset_id(source) == found
