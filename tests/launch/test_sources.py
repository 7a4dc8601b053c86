"""Every task and every source of traces, through the commands."""

import json
import shutil

import pytest

from forkwise.data.trace import sampled_spans
from forkwise.launch.stages import samples
from forkwise.launch.stages import train as stage_training
from tests.commands import read_rows, read_stages, stop_at
from tests.tasks.synthesis.mock_teacher import TeacherServer, failure

QUICK = ["stages.sft.steps=2", "stages.grpo.steps=1", "eval.problems=2", "wandb.mode=disabled"]
ROOMY = [*QUICK, "model.scratch.context=4096", "threads.max_tokens=8", "task.options={}"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("search", ["threads.join=cache", "latency.workers=2", "latency.prefill_cost=0.1"]),
        ("countdown", ["threads.context=isolated"]),
        ("arithmetic", ["threads.join=full"]),
        ("code", ["task.options.execute=true"]),
    ],
)
def test_a_task_goes_through_every_stage(tmp_path, forkwise, task, settings):
    result = forkwise("run", "smoke", f"run.dir={tmp_path}", f"task.name={task}", *ROOMY, *settings)
    assert result.code == 0, result.err
    counts = read_stages(tmp_path)[0]["traces"]
    assert counts["kept"] + sum(counts["dropped"].values()) == 16
    assert counts["forked"] > 0
    assert "with a wrong answer" not in counts["dropped"]


def test_a_model_folder_cannot_turn_execution_on(smoke, tmp_path, forkwise):
    model = shutil.copytree(smoke / "model", tmp_path / "model")
    stored = json.loads((model / "forkwise.json").read_text())
    (model / "forkwise.json").write_text(
        json.dumps(stored | {"tasks": {"code": {"execute": True}}})
    )
    (file := tmp_path / "a.jsonl").write_text('{"question": "f", "answer": "assert f()"}')
    for problems in ("code", file):
        result = forkwise("eval", model, problems)
        assert result.code == 2
        assert "task.options.execute=true" in result.err
    assert forkwise("eval", model, file, "task.options.execute=true").code == 0


def test_self_training_trains_on_the_very_ids_that_it_sampled(
    smoke, tmp_path, forkwise, monkeypatch
):
    folder = shutil.copytree(smoke, tmp_path / "run", ignore=shutil.ignore_patterns("wandb"))
    jobs, train = [], stage_training.train_on_ranks
    monkeypatch.setattr(
        stage_training, "train_on_ranks", lambda j, *r: jobs.append([*j.traces]) or train(j, *r)
    )
    drawn, sample = [], samples.sample_own_traces
    monkeypatch.setattr(
        samples, "sample_own_traces", lambda *a: drawn.append(sample(*a)) or drawn[0]
    )
    stage = "stages.own={kind: sft, traces: self, steps: 2, prompts: 40, samples: 8}"
    result = forkwise("run", "smoke", f"run.dir={folder}", "wandb.mode=disabled", stage)

    assert result.code == 0, result.err
    counts = read_stages(folder)[-2]["traces"]
    assert counts["kept"] + sum(counts["dropped"].values()) == 40 * 8
    assert f"own: {counts['kept']} traces" in result.err
    rows = forkwise("inspect", folder / "traces/own.jsonl", "--json", "--task", "powers").rows()
    assert [row["correct"] for row in rows] == [True] * counts["kept"]
    assert len(jobs[0]) == counts["kept"]
    for trained, example in zip(jobs[0], drawn[0][0], strict=True):
        spans = sampled_spans(example.trace.root)
        assert all(span.logprobs for span in spans)
        assert [span.ids for span in sampled_spans(trained.root)] == [span.ids for span in spans]


def test_a_teacher_marks_the_traces_of_a_run(tmp_path, forkwise, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    steps = "The pens cost {0}.\nThe pads cost 5.\nThat makes {1}.\n#### {1}"
    rows = [{"question": f"Cost {n}?", "answer": steps.format(n, n + 5)} for n in range(7)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows[1:])))
    (tmp_path / "test.jsonl").write_text(json.dumps(rows[0]))
    with TeacherServer() as server:
        usual = server.script

        def script(call):
            if len(server.calls) == 1:
                return failure(429)
            return "<spawn>" if "Cost 3?" in str(call) else usual(call)

        server.script = script
        command = [
            *("smoke", f"run.dir={tmp_path / 'run'}", "task.name=math", *ROOMY),
            *(f"task.{split}={tmp_path / split}.jsonl" for split in ("train", "test")),
            *("stages.sft.traces=teacher", f"teacher.url={server.url}", "teacher.model=any"),
            *(f"teacher.cache={tmp_path / 'cache'}", "teacher.concurrency=1"),
            "threads.max_tokens=64",
        ]
        report = "sft: 5 traces, 5 with a fork; dropped 1 with a malformed rewrite"
        assert report in forkwise("synth", *command).err
        assert len(server.calls) == 7
    result = forkwise("run", *command)  # from the cache: the server is gone
    assert (result.code, report in result.err) == (0, True)
    stop_at(monkeypatch, paused := tmp_path / "paused", "sft", 1)
    assert forkwise("run", *command, f"run.dir={paused}").code == 75
    # None of these may ask the teacher again.
    command.append(f"teacher.cache={tmp_path / 'empty'}")
    (seen := tmp_path / "seen.jsonl").write_text(json.dumps(rows[1]))
    refused = forkwise("run", *command, f"run.dir={paused}", f"benchmarks.seen.problems={seen}")
    assert "benchmarks.seen: sft has trained on 1 of" in refused.err
    assert forkwise("run", *command, f"run.dir={paused}").code == 0
    assert forkwise("run", *command).code == 0
    assert "other settings: seed" in forkwise("run", *command, "seed=1").err


@pytest.mark.slow
def test_real_parallel_traces_are_inspected_and_trained_on(real_problems, tmp_path, forkwise):
    file = real_problems / "verl_parallel_sft_first100.parquet"
    rows = forkwise("inspect", file, "--json").rows()
    assert sum(sum(row["widths"]) for row in rows) == 245
    command = ["smoke", f"run.dir={tmp_path}", "task.name=math", f"task.train={file}", *ROOMY]
    command += ["stages.sft.steps=12", "stages.sft.batch_size=2", "threads.max_width=8"]
    result = forkwise("run", *command, "threads.max_tokens=800")
    assert (result.code, "threads.join=full" in result.err) == (0, True)
    losses = [row["loss"] for row in read_rows(tmp_path / "metrics.jsonl")]
    assert losses[11] < 0.9 * losses[0]


def test_a_task_reads_its_own_columns(real_problems, smoke, forkwise):
    file = real_problems / "countdown_cd3_test.jsonl"
    assert "--task" in forkwise("inspect", file).err
    rows = forkwise("inspect", file, "--json", "--task", "countdown").rows()
    assert (len(rows), rows[0]["answer"]) == (256, "23")
    command = ["eval", smoke / "model", file, "--task", "countdown", "--limit", 2, "--json"]
    assert forkwise(*command).rows()[0]["problems"] == 2


@pytest.mark.parametrize("column", ["text", "output"])
def test_a_broken_trace_of_ours_is_refused_in_any_column(tmp_path, forkwise, column):
    row = {"question": "q", "answer": 1, column: "<spawn><task>a</spawn>1"}
    (file := tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert "line 1: bad trace" in forkwise("inspect", file).err


@pytest.mark.parametrize(("column", "answer"), [("Ground_Truth", "6"), ("label", "6"), ("x", "7")])
def test_a_trace_is_never_its_own_gold_in_silence(tmp_path, forkwise, column, answer):
    row = {"question": "2+4?", column: "6", "output": "\\boxed{7}"}
    (file := tmp_path / "a.jsonl").write_text(json.dumps(row))
    result = forkwise("inspect", file, "--json")
    assert result.rows()[0]["answer"] == answer
    assert ("line 1: with no answer column" in result.err) == (answer == "7")


def test_drawn_traces_that_overflow_are_dropped_and_counted(tmp_path, forkwise):
    result = forkwise("run", "smoke", f"run.dir={tmp_path}/a", *QUICK, "model.scratch.context=36")
    counts = read_stages(tmp_path / "a")[0]["traces"]
    ((reason, dropped),) = counts["dropped"].items()
    assert 0 < dropped == 16 - counts["kept"]
    assert f"dropped {dropped} {reason}" in result.err
    assert "context of 36" in reason
    result = forkwise("run", "smoke", f"run.dir={tmp_path}/b", *QUICK, "model.scratch.context=20")
    assert "nothing to train on" in result.err
