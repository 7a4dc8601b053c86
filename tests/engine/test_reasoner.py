import pytest

from forkwise import Reasoner, UserError
from forkwise.configs.schema import Latency, Threads
from tests.commands import read_rows


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"thread": Threads()}, "'thread' is no section.*Did you mean 'threads'"),
        ({"temperature": 0.6}, "'temperature' is no section"),
        ({"threads": {"max_depth": 0}}, "threads must be a Threads"),
        ({"threads": Threads(join="all")}, "threads.join must be one of"),
        ({"latency": Latency(workers=0)}, "latency.workers must be at least 1"),
    ],
    ids=range(5),
)
def test_a_bad_section_is_named(smoke, sections, cause):
    with pytest.raises(UserError, match=cause):
        Reasoner(smoke / "model", **sections)
    with pytest.raises(UserError, match=cause):
        Reasoner(smoke / "model").using(**sections)


def test_a_watcher_sees_the_tree_after_every_step(smoke):
    question, trees = read_rows(smoke / "stages/grpo-merged/rollouts.jsonl")[0]["question"], []
    response = Reasoner(smoke / "model").generate(question, watch=lambda tree: trees.append(tree()))
    assert len(trees) == response.critical_path
    assert trees[-1] == response.trace.root


def test_the_command_passes_on_its_filters(smoke, forkwise):
    row = read_rows(smoke / "stages/grpo-merged/rollouts.jsonl")[0]

    def answer(*options):
        return forkwise("generate", smoke / "model", row["question"], *options)

    assert answer("--temperature", 9).out != row["text"] + "\n"
    assert answer("--temperature", 9, "--top-k", 1).out == row["text"] + "\n"
    assert answer("--temperature", 9, "--top-p", 0.001).out == row["text"] + "\n"
    assert "top_p must be above 0" in answer("--top-p", 95).err
