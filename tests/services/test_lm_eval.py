"""lm-evaluation-harness scores a served model with its own settings for GSM8K."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.commands import read_rows
from tests.engine.server.test_reply import THOUGHT, scripted_thinker

pytestmark = pytest.mark.services

GOLDS = [7, 7, 7, 8]


def write_task(folder, harness):
    """Write a task that is the harness's `gsm8k`, apart from the file that it reads."""
    rows = [{"question": f"Row {n}?", "answer": f"#### {gold}"} for n, gold in enumerate(GOLDS * 2)]
    (problems := folder / "problems.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "include": str(next(harness.glob("lib/*/site-packages/lm_eval/tasks/gsm8k/gsm8k.yaml"))),
        "task": "local_gsm8k",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": dict.fromkeys(["train", "test"], str(problems))},
    }
    (folder / "task.yaml").write_text(json.dumps(task))


def test_it_scores_the_reply_of_a_model_that_thinks_forks_and_goes_on_to_a_new_question(tmp_path):
    write_task(tmp_path, harness := Path(os.environ["FORKWISE_LM_EVAL"]))
    with scripted_thinker(tmp_path / "model", "qwen3") as (client, script, _):
        for _ in GOLDS:  # strict-match takes the first number, and flexible-extract the last
            script(f"#### 1\n\n{THOUGHT}", "#### 7\n\nQuestion: And now?\nAnswer: #### 9")
        command = [
            *(harness / "bin/lm_eval", "--model", "local-chat-completions"),
            *("--model_args", f"model=any,base_url={client.base_url}chat/completions"),
            *("--apply_chat_template", "--include_path", tmp_path, "--tasks", "local_gsm8k"),
            *("--limit", str(len(GOLDS)), "--log_samples", "--output_path", tmp_path / "out"),
        ]
        environment = {"OPENAI_API_KEY": "secret", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        subprocess.run(command, env=environment, check=True, timeout=600)
    (results,) = tmp_path.glob("out/*/results_*.json")
    scores = json.loads(results.read_text())["results"]["local_gsm8k"]
    assert scores["exact_match,strict-match"] == scores["exact_match,flexible-extract"] == 0.75
    (samples,) = tmp_path.glob("out/*/samples_*.jsonl")
    assert {row["resps"][0][0] for row in read_rows(samples)} == {"#### 7\n\n"}
