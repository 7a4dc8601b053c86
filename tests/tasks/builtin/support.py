from forkwise.data.text import conclusion
from forkwise.data.vocabulary import CHARACTERS
from forkwise.tasks.task import judge_reply


def is_solved(task, root, problem):
    """Whether a tree from `read_trace` ends in the problem's answer."""
    return judge_reply(task, problem, conclusion(root, CHARACTERS))
