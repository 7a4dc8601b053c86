"""A run's sampled test scores, and its benchmarks."""

import json
import re
from statistics import fmean

import pytest

from forkwise import RunResult, evaluate
from forkwise.configs.load import load_config
from forkwise.engine import reasoner
from forkwise.launch.inputs.sources import check_inputs
from tests.commands import call, read_rows, read_stages
from tests.launch.folders import TINY, contents, copy, state
from tests.launch.wandb_logs import wandb_runs

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 5}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def exam(tmp_path_factory):
    rows = ({"question": f"Sum A {n}^2 B 3^2 mod 12", "answer": n % 11} for n in range(2, 7))
    return write(tmp_path_factory.mktemp("exam") / "exam.jsonl", rows)


@pytest.fixture(scope="module")
def settings(smoke, exam):
    """Those of a short run that starts from a trained model, and samples its answers."""
    own = [f"model.name={smoke / 'model'}", "stages.sft.learning_rate=1e-3", "wandb.mode=offline"]
    sampled = [f"eval.{key}={value}" for key, value in (SAMPLING | {"samples": 2}).items()]
    benchmark = [f"benchmarks.exam.problems={exam}", "benchmarks.exam={task: powers, samples: 3}"]
    return [*TINY, *own, *sampled, *benchmark]


@pytest.fixture(scope="module")
def scored(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "scored"
    assert call("run", "smoke", f"run.dir={folder}", *settings) == 0
    return folder


@pytest.fixture
def again(scored, settings, tmp_path, forkwise):
    """Gives the `run` command on a copy of `scored`, in `tmp_path / "run"`."""
    command = ["run", "smoke", f"run.dir={copy(scored, tmp_path / 'run')}", *settings]
    return lambda *more: forkwise(*command, "wandb.mode=disabled", *more)


@pytest.fixture
def answered(monkeypatch):
    """The responses that have been sampled in this test."""
    responses, build = [], reasoner.build_response

    def counted(*arguments):
        responses.append(build(*arguments))
        return responses[-1]

    monkeypatch.setattr(reasoner, "build_response", counted)
    return responses


def as_rows(rollouts):
    return [{"format_version": 1} | rollout.to_json() for rollout in rollouts]


def test_a_runs_test_scores_are_those_of_eval_with_the_same_sampling(scored):
    alone = evaluate(scored, "powers", limit=2, samples=2, **SAMPLING)
    last = read_stages(scored)[-1]
    assert read_rows(scored / "stages/grpo-merged/rollouts.jsonl") == as_rows(alone.rollouts)
    assert last["eval"].items() <= alone.to_json().items()
    assert last["eval"]["sampling"] == last["retention"]["powers"]["sampling"] == SAMPLING
    assert "avg@2, at temperature 0.7, top-p 0.9, top-k 5" in str(RunResult.load(scored))


def test_greedy_scores_store_no_sampling(smoke):
    assert "sampling" not in (smoke / "summary.json").read_text()


def test_the_final_model_answers_all_rows_against_the_first_without_forks(scored, exam):
    ours = evaluate(scored, exam, samples=3, **SAMPLING)
    first = evaluate(scored / "initial", exam, "threads.max_depth=0", samples=3, **SAMPLING)
    result = RunResult.load(scored)
    stored, baseline = result.benchmarks["exam"], result.benchmarks["exam"].baselines["initial"]
    assert (stored.problems, stored.samples, baseline.spawn_rate) == (5, 3, 0)
    assert as_rows(stored.rollouts) == as_rows(ours.rollouts)
    assert as_rows(baseline.rollouts) == as_rows(first.rollouts)
    assert stored.accuracy == fmean(rollout.correct for rollout in ours.rollouts)
    speed_up = first.critical_path / ours.critical_path
    assert baseline.comparison.speed_up.value == pytest.approx(speed_up)
    assert re.search(rf"initial +3 .* {speed_up:.2f} \(", str(result))
    assert ["benchmarks" in stage for stage in read_stages(scored)] == [False] * 3 + [True]
    logged = wandb_runs(scored)["stage-eval"].logged
    assert logged("benchmarks/exam.accuracy") == [stored.accuracy]
    assert logged("benchmarks/exam.initial.speed_up") == [pytest.approx(speed_up)]


def test_a_finished_run_answers_only_what_is_new(again, answered, tmp_path):
    before = state(run := tmp_path / "run")
    assert ("stays as it is" in again().err, state(run)) == (True, before)
    added = again("benchmarks.drawn={task: powers, baseline: false, options: {terms: [2, 3]}}")
    assert (added.code, "drawn" in added.out, len(answered)) == (0, True, 2 * 2), added.err
    assert (again("benchmarks.exam.samples=1").code, len(answered)) == (0, 4 + 2 * 5)
    assert RunResult.load(run).benchmarks["exam"].samples == 1
    assert (again().code, len(answered)) == (0, 14)  # the first answers are still there
    assert RunResult.load(run).benchmarks["exam"].samples == 3
    kept = {name: data for name, data in before[0].items() if name.startswith(("stages", "bench"))}
    assert kept.items() <= contents(run).items()


@pytest.mark.parametrize("before_pause", [4, 15 + 4], ids=["model", "baseline"])
def test_a_pause_loses_no_answer(again, answered, scored, tmp_path, monkeypatch, before_pause):
    run, build = tmp_path / "run", reasoner.build_response
    for file in run.glob("benchmarks/exam/*"):
        file.unlink()

    def pausing(*arguments):
        if len(answered) == before_pause - 1:
            (run / "stop").touch()
        return build(*arguments)

    monkeypatch.setattr(reasoner, "build_response", pausing)
    assert (again().code, len(answered)) == (75, before_pause)
    assert (again().code, len(answered)) == (0, 2 * 15)
    assert contents(run / "benchmarks") == contents(scored / "benchmarks")
    assert read_stages(run) == read_stages(scored)


def test_an_edited_checker_or_column_is_scored_again(again, tmp_path):
    def accuracy(expected, verdict):
        (tmp_path / "judge.py").write_text(
            "class Judge:\n"
            "    def trace(self, problem, rng, limits): ...\n"
            f"    def is_correct(self, response, problem): return {verdict}\n"
        )
        rows = [{"question": "Sum A 2^2 B 3^2 mod 12", "answer": 1, "rubric": expected}]
        own = {"task": tmp_path / "judge.py:Judge", "problems": write(tmp_path / "own.jsonl", rows)}
        assert again(*(f"benchmarks.own.{key}={x}" for key, x in own.items())).code == 0
        return read_stages(tmp_path / "run")[-1]["benchmarks"]["own"]["accuracy"]

    by_rubric = "problem.columns['rubric'] == 'yes'"
    assert accuracy("yes", by_rubric) > 0
    assert accuracy("no", by_rubric) == 0
    assert accuracy("no", "True") > 0


def test_answers_are_taken_from_a_reused_run(again, answered, scored, tmp_path):
    (file,) = tmp_path.glob("run/benchmarks/exam/initial-*")
    file.unlink()
    assert (again(f"run.reuse={scored}").code, answered) == (0, [])
    assert contents(tmp_path / "run/benchmarks") == contents(scored / "benchmarks")


@pytest.mark.slow
def test_more_steps_score_the_new_model_against_the_same_baseline(again, scored, tmp_path):
    assert again("stages.grpo.steps=2").code == 0
    old, new = (read_stages(run)[-1]["benchmarks"]["exam"] for run in (scored, tmp_path / "run"))
    assert old["rollouts"] != new["rollouts"]
    assert old["baselines"]["initial"]["rollouts"] == new["baselines"]["initial"]["rollouts"]
    assert contents(scored / "benchmarks").items() < contents(tmp_path / "run/benchmarks").items()


def test_a_benchmark_is_kept_out_of_training_and_validation(tmp_path):
    rows = [{"question": f"What is {n} and {n * n}?", "answer": n} for n in range(200)]
    files = [f"task.train={write(tmp_path / 'train.jsonl', rows)}", "merge.step=auto"]
    exam = [f"benchmarks.exam.problems={write(tmp_path / 'exam.jsonl', rows[:100])}"]

    def answers(*more):
        config = load_config("smoke", ["task.name=math", "task.options={}", *files, *more])
        source = check_inputs(config)[0]["math"]
        parts = source.problems.train(1, ""), source.held_out.validation
        return [min(int(problem.answer) for problem in part) for part in parts]

    assert max(answers()) < 100 <= min(answers(*exam))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("eval.temperature=0 eval.samples=2", "eval.samples is 2, but a temperature of 0"),
        ("eval.temperature=0 eval.top_p=0.9", "eval.top_p is 0.9"),
        ("eval.temperature=1e-9", "eval.temperature must be"),
        ("benchmarks.a.problems=absent.jsonl", "benchmarks.a: absent.jsonl"),
        ("benchmarks.a.task=math", "benchmarks.a: name a file"),
        (
            "benchmarks.a.problems={exam} benchmarks.a.columns.answer=x",
            "a.columns.answer",
        ),
        (
            "benchmarks.a.task=powers benchmarks.a.top_k=5 benchmarks.a.temperature=0",
            "benchmarks.a.top_k is 5",
        ),
        ("benchmarks.a.problems={long}", "long.jsonl, line 1: needs a context of"),
    ],
)
def test_a_bad_setting_is_refused_before_training(exam, tmp_path, forkwise, given, message):
    long = write(tmp_path / "long.jsonl", [{"question": "? " * 200, "answer": 1}])
    words = given.format(exam=exam, long=long).split()
    refused = forkwise("run", "smoke", f"run.dir={tmp_path / 'run'}", *TINY, *words)
    assert (refused.code, message in refused.err) == (2, True), refused.err
    assert not (tmp_path / "run/stages").exists()
