"""Checking that an exported model is the one that the run evaluated last."""

import filecmp
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from forkwise.configs.schema import Config
from forkwise.console import console
from forkwise.data.problems import Turn
from forkwise.data.response import Response
from forkwise.data.text import render
from forkwise.data.trace import Trace
from forkwise.errors import UserError
from forkwise.report.record import RunRecord

_ANSWERS, _TOKENS = 8, 256  # how many answers are replayed, and how many tokens of each
# Rounding flips a near tie now and then, so the largest gap grows with an answer's length. The
# check therefore uses the share of tokens with a clear gap, which does not.
_CLEAR_GAP = 0.25  # nats below the model's first choice
_TOLERATED_SHARE, _TOLERATED_TOKENS = 0.05, 2


def check_files(model: Path, names: Iterable[str], evaluated: Path) -> None:
    """Refuse a final model whose files differ from what is left of the evaluated one."""
    for name in sorted(names):
        if not (original := evaluated / name).is_file():
            continue
        file = model / name
        truncated = file.suffix == ".safetensors" and original.stat().st_size < file.stat().st_size
        if not truncated and not filecmp.cmp(file, original, shallow=False):
            raise UserError(
                f"the final model's {file.name} differs from {original}, which the run evaluated, "
                "and a changed model gives other answers. Restore the changed one from the other. "
                "Nothing is exported."
            )


def check_reload(model: Path, record: RunRecord, dtype: str, final: Path) -> None:
    """Load an export that is stored in `dtype`, and refuse it unless it answers as the run did.

    Sampled answers show nothing of that, so the greedy ones of the `final` model take their place.
    """
    from forkwise.engine.reasoner import Reasoner
    from forkwise.evals.likelihood import greedy_gaps

    stage = record.stages[-1]
    distinct = {outline.problem.turns(): index for index, outline in enumerate(stage.outlines)}
    forked_first = sorted(distinct.values(), key=lambda i: not stage.outlines[i].response.widths)
    rollouts = [stage.rollouts[index] for index in forked_first[:_ANSWERS]]
    chosen = [(rollout.problem.turns(), rollout.response) for rollout in rollouts]
    if "sampling" in stage.summary["eval"]:
        questions = [turns for turns, _ in chosen]
        chosen = [*zip(questions, _greedy_answers(final, record.config, questions), strict=True)]
    engine = replace(record.config.engine, cache_tokens=1)  # nothing is decoded
    if dtype == "bfloat16":  # as its users will run it. The engine does not compute in float16.
        engine = replace(engine, dtype="bfloat16")
    reasoner = Reasoner(model, engine=engine)
    vocabulary, rules = reasoner.vocabulary, record.config.threads
    traces = [
        Trace(vocabulary.conversation(turns), response.trace.root) for turns, response in chosen
    ]
    if reasoner.inference.threads != rules:
        raise _refusal("its thread settings are not the run's")
    if [render(trace.root, vocabulary) for trace in traces] != [r.text for _, r in chosen]:
        raise _refusal("its tokenizer spells the stored tokens differently")
    gaps = greedy_gaps(reasoner, traces, _TOKENS)
    missed = sum(not gap <= _CLEAR_GAP for gap in gaps)  # NaN too
    if missed > _TOLERATED_TOKENS + _TOLERATED_SHARE * len(gaps):
        rounded = dtype != "float32"
        advice = " If not, rounding is the cause: give --dtype float32." * rounded
        raise _refusal(f"in {dtype}, it would not choose {missed} of {len(gaps)} tokens", advice)
    console.print(
        f"reloaded in {dtype}, it agrees with {len(gaps) - missed} of {len(gaps)} tokens "
        f"of {len(chosen)} of the run's answers"
    )


def _greedy_answers(
    model: Path, config: Config, questions: Sequence[tuple[Turn, ...]]
) -> list[Response]:
    from forkwise.engine.reasoner import Reasoner

    short = replace(config.threads, max_tokens=min(config.threads.max_tokens, _TOKENS))
    return Reasoner(model, engine=config.engine).using(threads=short).generate_batch(questions)


def _refusal(cause: str, advice: str = "") -> UserError:
    return UserError(
        f"the final model gives other answers than in the run's last evaluation: {cause}. "
        f"Has a file of it been changed?{advice} Nothing is exported."
    )
