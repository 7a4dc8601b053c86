"""The verdict on a response: find its answer, then compare as cheaply as the answer allows."""

from forkwise.rewards.extraction import MAX_ANSWER_CHARS, final_answer
from forkwise.rewards.notation import normalize, read_number, read_words
from forkwise.rewards.symbolic_client import symbolically_equal


def is_correct(response: str, gold: str | int | float) -> bool:
    """Whether the final answer of `response` equals `gold`, by the rules in docs/answers.md.

    Safe in any thread or process. Raises RuntimeError if the comparison needs math-verify and
    its process cannot be run.
    """
    # A table's missing cell arrives as None or NaN, which must not match its own spelling.
    if gold is None or gold != gold:
        return False
    answer, gold = final_answer(response), str(gold)
    if max(len(answer), len(gold)) > MAX_ANSWER_CHARS:
        return False
    answer, gold = normalize(answer), normalize(gold)
    if not answer or not gold:
        return False
    if answer == gold:
        return True
    if (number := read_number(answer)) and (gold_number := read_number(gold)):
        return number.matches(gold_number)
    if "\\text" in answer + gold and (words := read_words(answer)) and read_words(gold):
        return words == read_words(gold)
    return symbolically_equal(answer, gold)
