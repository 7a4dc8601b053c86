"""The files that a recipe names: a hostfile, and a DeepSpeed configuration."""

import json

import pytest

from forkwise.configs.deepspeed import deepspeed_config
from forkwise.configs.hostfile import read_hosts
from forkwise.configs.load import load_config
from forkwise.errors import UserError


def test_a_hostfile_as_people_save_it_sets_the_ranks(tmp_path):
    path = tmp_path / "hosts"
    path.write_bytes(b"\xef\xbb\xbf# ours\r\n\r\nme@a.lan\tSlots = 3  # new\r\n b slots=1")
    assert read_hosts(path) == {"me@a.lan": 3, "b": 1}
    assert load_config("smoke", [f"launch.hostfile={path}"]).launch.ranks == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no host"),
        ("a", "line 1: expected 'name slots=N'"),
        ("a slots=0", "line 1"),
        ("a slots=1\n-v slots=1", "line 2"),
        ("a slots=1\na slots=2", "a is listed twice"),
    ],
)
def test_a_bad_hostfile_is_named(tmp_path, text, message):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(UserError, match=message):
        read_hosts(tmp_path / "hosts")


def sharding_of(tmp_path, own):
    (tmp_path / "own.json").write_text(json.dumps(own), encoding="utf-16")
    return load_config("smoke", [f"sharding.deepspeed={tmp_path / 'own.json'}"]).sharding


def test_a_users_json_decides_the_sharding_and_keeps_its_tuning(tmp_path):
    zero = {
        "stage": 3,
        "offload_param": {"device": "cpu", "pin_memory": True},
        "overlap_comm": True,
    }
    sharding = sharding_of(tmp_path, {"zero_optimization": zero, "fp16": {"enabled": True}})
    assert (sharding.zero, sharding.offload_parameters) == (3, True)
    config = deepspeed_config(sharding, bfloat16=False)
    assert config["zero_optimization"].items() >= zero.items()
    assert "fp16" not in config


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ([], "must hold a JSON object"),
        ({"zero_optimization": True}, "a section is not a JSON object"),
        ({"zero_optimization": {"stage": 4}}, "sharding.zero must be from 0 to 3"),
        ({"zero_optimization": {"stage": "2"}}, "sharding.zero cannot be '2'"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "not 'nvme'"),
        (
            {"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}},
            "sharding.zero=3",
        ),
    ],
)
def test_a_json_that_cannot_run_is_refused(tmp_path, own, message):
    with pytest.raises(UserError, match=message):
        sharding_of(tmp_path, own)
