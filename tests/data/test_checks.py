import pytest

from forkwise.data.checks import has_duplicate_threads, has_empty_thread
from forkwise.data.markup import Branch, race
from forkwise.data.text import parse
from forkwise.data.trace import forks
from forkwise.data.vocabulary import Characters

WORDS = Characters()
WINNER = Branch("a", "", "1")


@pytest.mark.parametrize(
    ("others", "empty", "duplicate"),
    [
        ([Branch("b", "x", None), Branch("b", "y", None)], False, False),
        ([Branch("b", " \n", None)], True, False),
        ([Branch("b", "x", None), Branch("c", "x", None)], False, True),
        ([Branch("b", "", None, cancelled=True)] * 2, False, False),
    ],
)
def test_wasted_threads(others, empty, duplicate):
    (fork,) = forks(parse(race([WINNER, *others]), WORDS))
    assert (has_empty_thread(fork, WORDS), has_duplicate_threads(fork)) == (empty, duplicate)
