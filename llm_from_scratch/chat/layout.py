"""From a chat to what its template is given: tools, earlier calls and their results."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from llm_from_scratch.chat.calls import ID_LENGTH, ToolCall
from llm_from_scratch.chat.formats.lfm2 import Lfm2
from llm_from_scratch.chat.formats.mistral import ID, Mistral
from llm_from_scratch.chat.formats.phi import Phi
from llm_from_scratch.chat.formats.qwen import Qwen
from llm_from_scratch.chat.markers import Markers
from llm_from_scratch.chat.template import Template
from llm_from_scratch.chat.tools import Tool
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.text.messages import plain_messages, with_parsed_arguments
from llm_from_scratch.text.tokenizer import as_token

Turn = dict[str, Any]

INSTRUCTIONS = """You can call these tools, each described by one line of JSON:
{tools}

To call one, write its name and its arguments like this:
{example}
Its result will come in the next turn. If you need no tool, just answer."""
PHI_SYSTEM = "You are a helpful assistant with some tools."  # as in Phi-4-mini's model card


def checked_turns(messages: Sequence[Mapping[str, Any]], markers: Markers) -> list[Turn]:
    """Plain messages, with calls in OpenAI's shape, and nothing from a tool that makes a token."""
    turns = plain_messages(messages)
    for index, turn in enumerate(turns):
        if "tool_calls" in turn:
            turn["tool_calls"] = _checked_calls(turn["tool_calls"], index)
            parsed = with_parsed_arguments(turn)["tool_calls"]  # JSON's escapes may hide a spelling
            if (disarmed := markers.disarm(parsed)) != parsed:
                turn["tool_calls"] = disarmed
        if turn["role"] == "tool":
            turn.update(markers.disarm(turn))
        if isinstance(turn.get("reasoning"), str):  # as Qwen3's and LFM2.5's templates name it
            for name in ("reasoning_content", "thinking"):
                turn.setdefault(name, turn["reasoning"])
    return turns


def _checked_calls(calls: object, index: int) -> list[Turn]:
    checked = []
    for given in calls if isinstance(calls, list | tuple) else [None]:
        fields = vars(given) if isinstance(given, ToolCall) else given
        call = dict(fields) if isinstance(fields, Mapping) else {}
        function = call.get("function") or {
            key: call.pop(key, None) for key in ("name", "arguments")
        }
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise LLMError(
                f"In messages[{index}], tool_calls must be a list of ToolCall, or of dicts such as "
                '{"id": "1", "function": {"name": "add", "arguments": "{}"}}.'
            )
        function = {**function, "arguments": function.get("arguments") or "{}"}
        checked.append({"type": "function", **call, "function": function})
    return checked


def lay_out(turns: list[Turn], tools: Sequence[Tool] | None, template: Template) -> list[Turn]:
    """The turns, with whatever the template would drop or refuse put in a form that it takes."""
    writer = type(template.format) if isinstance(template.format, Lfm2 | Phi) else Qwen
    if isinstance(template.format, Mistral):
        turns = list(_with_short_ids(turns))
    if not template.writes_calls:
        turns = [_with_calls_as_text(turn, writer) for turn in turns]
    elif not template.writes_several_calls:
        turns = _one_call_a_turn(turns)
    if not (template.writes_results and template.writes_data):
        turns = [_with_data_as_text(turn) for turn in turns]
    if not template.writes_results:
        turns = _with_results_as_text(turns)
    if not tools or template.lists_tools:
        return turns
    if template.lists_system_tools:
        return _with_system_tools(turns, tools)
    listed = "\n".join(_as_json(tool["function"]) for tool in tools)
    example = writer.write([("tool_name", {"argument_name": "value"})])
    return _with_instructions(turns, INSTRUCTIONS.format(tools=listed, example=example), template)


def _with_short_ids(turns: list[Turn]) -> Iterator[Turn]:
    """Nine letters and digits, the same in every request. Without ids, results go by order."""

    def short(given: object, numbers: Iterator[int]) -> str:
        text = str(given or next(numbers))
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        return text if re.fullmatch(ID, text) else digest[:ID_LENGTH]

    calls, results = count(), count()
    for turn in turns:
        if "tool_calls" in turn:
            renamed = [call | {"id": short(call.get("id"), calls)} for call in turn["tool_calls"]]
            yield turn | {"tool_calls": renamed}
        elif turn["role"] == "tool":
            yield turn | {"tool_call_id": short(turn.get("tool_call_id"), results)}
        else:
            yield turn


def _with_calls_as_text(turn: Turn, writer: type[Lfm2 | Phi | Qwen]) -> Turn:
    if "tool_calls" not in turn:
        return turn
    functions = [call["function"] for call in with_parsed_arguments(turn)["tool_calls"]]
    calls = writer.write([(f["name"], f["arguments"]) for f in functions])
    others = {key: value for key, value in turn.items() if key != "tool_calls"}
    return others | {"content": f"{turn['content']}\n{calls}" if turn["content"] else calls}


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each call is followed by its own result, as such a template may show no ids."""
    laid, left = [], turns[::-1]
    while left:
        turn = left.pop()
        if len(calls := turn.get("tool_calls", ())) < 2:
            laid.append(turn)
            continue
        results = []
        while left and left[-1]["role"] == "tool":
            results.append(left.pop())
        for index, call in enumerate(calls):
            laid.append(turn | {"content": "" if index else turn["content"], "tool_calls": [call]})
            own = [result for result in results if result.get("tool_call_id") == call.get("id")]
            if result := next(iter(own or results), None):
                results.remove(result)
                laid.append(result)
        laid += results
    return laid


def _with_data_as_text(turn: Turn) -> Turn:
    """Only a result's content can be other than text. Qwen3's template would quietly drop it."""
    content = turn["content"]
    return turn if isinstance(content, str) else turn | {"content": _as_json(content)}


def _with_results_as_text(turns: list[Turn]) -> list[Turn]:
    """Results become the user's, in one turn: many templates want the two roles to alternate."""
    laid: list[Turn] = []
    after_result = False
    for turn in turns:
        if is_result := turn["role"] == "tool":
            result = turn["content"]
            text = f"{as_token('<tool_response>')}\n{result}\n{as_token('</tool_response>')}"
            turn = {"role": "user", "content": text}
        if after_result and turn["role"] == "user":
            turn = turn | {"content": f"{laid.pop()['content']}\n{turn['content']}"}
        laid.append(turn)
        after_result = is_result
    return laid


def _with_system_tools(turns: list[Turn], tools: Sequence[Tool]) -> list[Turn]:
    if turns[0]["role"] != "system":
        turns = [{"role": "system", "content": PHI_SYSTEM}, *turns]
    return [turns[0] | {"tools": _as_json([tool["function"] for tool in tools])}, *turns[1:]]


def _with_instructions(turns: list[Turn], text: str, template: Template) -> list[Turn]:
    first, *rest = turns
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if template.has_system_turn:
        return [{"role": "system", "content": text}, *turns]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
