"""Rows of tool calls, as OpenAI's fine-tuning files have them."""

import json

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("get_weather", "bookTable")
]


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": "1", "type": "function", "function": function}


def row(question, *calls, content=None, **columns):
    reply = {"role": "assistant", "content": content} | ({"tool_calls": [*calls]} if calls else {})
    return {"messages": [{"role": "user", "content": question}, reply], **columns}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(each) + "\n" for each in rows))
    return path


OSLO, ROME = call("get_weather", city="Oslo"), call("get_weather", city="Rome")
TABLE = call("bookTable", guests=4, outside=True)
