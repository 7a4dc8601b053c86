"""The request and the reply of a model that was trained on the `calls` task."""

import json
import secrets
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from forkwise.data.problems import Turn
from forkwise.data.response import Response, Row
from forkwise.data.tool_calls import WORDS, read_calls
from forkwise.data.tool_chats import tool_names, tool_turns
from forkwise.data.trace import Status, Tag
from forkwise.engine.server.protocol import ChatRequest, ChatResponse
from forkwise.engine.server.reply import Reply
from forkwise.errors import UserError


class _ToolMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Row] | None = None
    tool_calls: list[Row] | None = None


class ToolRequest(ChatRequest):
    """A request that may offer tools. The validation's context says if the prompt lists them."""

    messages: list[_ToolMessage] = Field(min_length=1)  # type: ignore[assignment]
    tools: list[Row] | None = None
    tool_choice: Literal["auto"] | None = None  # nothing makes the model call, or keeps it from it
    parallel_tool_calls: Literal[True] | None = None

    @field_validator("tools")
    @classmethod
    def _listed(cls, tools: Any, info: ValidationInfo) -> Any:
        try:
            tool_names(tools)
        except UserError as error:
            raise ValueError(str(error)) from None
        return tools if info.context else None

    def turns(self) -> list[Turn]:
        try:
            return [*tool_turns([message.model_dump() for message in self.messages], self.tools)]
        except UserError as error:
            raise ValueError(str(error)) from None

    def response(self, model: str) -> ChatResponse:
        return _ToolResponse(model, self.n or 1)


class _ToolResponse(ChatResponse):
    """Words stream as they come. Calls wait for the end, so that none of a broken reply is run."""

    def _message(self, reply: Reply, response: Response | None) -> tuple[Reply, list[Row]]:
        if reply.content.startswith(WORDS):
            return replace(reply, content=reply.content.removeprefix(WORDS)), []
        if response is None:
            return replace(reply, content=""), []
        is_whole = response.status is Status.COMPLETE and not reply.stop
        if not (
            is_whole and _is_all_reply(reply.content) and (calls := read_calls(response.conclusion))
        ):
            return reply, []
        return replace(reply, content=""), [
            {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": json.dumps(call.arguments, ensure_ascii=False),
                },
            }
            for call in calls
        ]


def _is_all_reply(content: str) -> bool:
    """Whether the conclusion leaves out no call: the content has no fork, or is a single one."""
    text = content.strip()
    is_one_fork = text.rfind(Tag.SPAWN) == 0 and text.endswith(Tag.END_THREAD)
    return is_one_fork or Tag.THREAD not in text
