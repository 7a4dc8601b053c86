"""What a model's chat template does with a conversation, found by rendering marked messages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from forkwise.data.problems import Turn
from forkwise.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

THINK, END_THINK = "<think>", "</think>"

_THINKING, _REPLY = "\0thinking\0", "\0reply\0"
_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # each template reads one


@dataclass(frozen=True)
class ReplyFormat:
    """The text that a template puts between its generation prompt and the end of the turn."""

    without_thinking: str = ""  # before a reply that has no thinking
    before_thinking: str | None = f"{THINK}\n"  # none if the prompt has closed the thinking
    after_thinking: str = f"\n{END_THINK}\n\n"
    after_reply: str = ""  # up to the next turn, including the end token
    verbatim: bool = True  # whether think tags and the white space around them are left alone
    trims: bool = False  # whether white space around the whole is removed

    def marks(self) -> tuple[str, str]:
        """The texts that open and close the thinking: `<think>` tags, or channel headers."""
        if END_THINK in self.after_thinking or not self.before_thinking:
            return THINK, END_THINK
        header = self.without_thinking
        ending = header if header and self.after_thinking.endswith(header) else self.after_thinking
        return self.before_thinking.strip(), ending.strip()


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._formats: dict[tuple[Turn, ...], ReplyFormat] = {}  # by system prompts
        self._shows: dict[tuple[str, ...], bool] = {}  # by roles

    def render(self, turns: Sequence[Turn], reply: dict[str, str] | None = None) -> str:
        """Render the generation prompt, or the whole conversation if a `reply` is given."""
        messages = [{"role": role, "content": text} for role, text in turns]
        messages += [{"role": "assistant", **reply}] if reply else []
        try:
            rendered = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=not reply
            )
            return str(rendered)
        except TemplateError as error:
            raise UserError(f"the chat template refuses the conversation: {error}") from None

    def fitted(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """Rewrite the turns, if need be, so that the template renders every one of them.

        Where it refuses or ignores a system turn, that text opens the next user turn.
        """
        for form in (turns, _without_system_turns(turns)):
            if self._shows_all(tuple(role for role, _ in form)):
                return form
        self.render(turns)  # raises the template's own error, if it has one
        roles = ", ".join(role for role, _ in turns)
        raise UserError(f"the chat template leaves out one of these turns: {roles}")

    def reply_format(self, turns: Sequence[Turn] = ()) -> ReplyFormat:
        """The format of a reply to these turns. Some system prompts switch the thinking off."""
        system = tuple(turn for turn in turns if turn[0] == "system")
        if system not in self._formats:
            self._formats[system] = self._probe(self.fitted([*system, ("user", "?")]))
        return self._formats[system]

    def _shows_all(self, roles: tuple[str, ...]) -> bool:
        if roles not in self._shows:
            marked = [(role, f"\0{number}\0") for number, role in enumerate(roles)]
            try:
                prompt = self.render(marked)
            except UserError:
                prompt = ""
            self._shows[roles] = all(mark in prompt for _, mark in marked)
        return self._shows[roles]

    def _probe(self, turns: Sequence[Turn]) -> ReplyFormat:
        prompt, default = self.render(turns), ReplyFormat()

        def with_reply(content: str, **fields: str) -> str:
            return self.render(turns, {"content": content, **fields})

        def continuation(text: str) -> str:
            """The text between the prompt and the reply, if `text` begins with the prompt."""
            return text.removeprefix(prompt).partition(_REPLY)[0] if text.startswith(prompt) else ""

        plain, verbatim = continuation(with_reply(_REPLY)), False
        thought = with_reply(_REPLY, **dict.fromkeys(_THINKING_FIELDS, _THINKING))
        before, after = default.before_thinking, default.after_thinking
        if not (has_field := _THINKING in thought):
            thought = with_reply(f"{before}{_THINKING}{after}{_REPLY}")
            block = f"{THINK}{_THINKING}{END_THINK}"
            verbatim = continuation(with_reply(block + _REPLY)) == block
        if shown := _THINKING in continuation(thought):
            before, _, after = continuation(thought).partition(_THINKING)
        if prompt.rstrip().endswith(THINK):
            before, plain = "", plain if END_THINK in plain else after
        elif prompt.rstrip().endswith(END_THINK) or (has_field and not shown):
            before = None
        return ReplyFormat(
            without_thinking=plain,
            before_thinking=before,
            after_thinking=after,
            after_reply=with_reply(_REPLY).partition(_REPLY)[2],
            verbatim=verbatim and bool(before),
            trims=f"\n{_REPLY}\n" not in with_reply(f"\n{_REPLY}\n"),
        )


def _without_system_turns(turns: Sequence[Turn]) -> list[Turn]:
    kept, pending = [], []
    for role, text in turns:
        if role == "system":
            pending.append(text)
        elif role == "user":
            kept.append((role, "\n\n".join([*pending, text])))
            pending = []
        else:
            kept.append((role, text))
    return kept
