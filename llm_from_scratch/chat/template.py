"""What a chat template does with tools, found by giving it small conversations."""

import re
from dataclasses import dataclass
from typing import Any, Self

from llm_from_scratch.chat.formats.format import Format
from llm_from_scratch.chat.formats.lfm2 import Lfm2
from llm_from_scratch.chat.formats.llama import Llama
from llm_from_scratch.chat.formats.mistral import Mistral, NamedMistral
from llm_from_scratch.chat.formats.phi import Phi
from llm_from_scratch.chat.formats.qwen import Qwen
from llm_from_scratch.chat.formats.qwen_xml import QwenXml
from llm_from_scratch.chat.markers import Markers
from llm_from_scratch.core.errors import LLMError

FORMATS: tuple[type[Format], ...] = (NamedMistral, Mistral, Lfm2, Phi, QwenXml, Qwen, Llama)

# Each of these has a word that no template would write of itself.
ARGUMENT = {"type": "string", "description": "Any text."}
PARAMETERS = {"type": "object", "properties": {"text": ARGUMENT}, "required": ["text"]}
FUNCTION = {"name": "listed", "description": "aardvark", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
SYSTEM, USER = {"role": "system", "content": "bandicoot"}, {"role": "user", "content": "Hi"}
CALLED = {"name": "called", "arguments": {"text": "capybara"}}
CALL = {"id": "123456789", "type": "function", "function": CALLED}
RESULT = {"role": "tool", "tool_call_id": "123456789", "name": "called"}
DATA = ({"found": 271828}, [{"found": 271828}], 271828)  # results that are not text


@dataclass(frozen=True)
class Template:
    """Whatever the template does not do is done for it."""

    format: Format
    lists_tools: bool
    lists_system_tools: bool  # those in the system message's own "tools", as JSON text
    writes_calls: bool
    writes_several_calls: bool  # in one turn
    writes_results: bool
    writes_data: bool  # a result that is not text
    has_system_turn: bool

    @classmethod
    def probe(cls, markers: Markers, with_tools: bool) -> Self:
        """A model may have one template for chats with tools, and another for the rest."""

        def render(*messages: Any, tools: Any = TOOLS if with_tools else None) -> str:
            try:
                return markers.tokenizer.render_chat(messages, tools=tools)
            except LLMError:
                return ""

        def exchange(calls: int, result: Any = "dugong", **options: Any) -> str:
            turn = {"role": "assistant", "tool_calls": [CALL] * calls}
            return render(USER, turn, *[RESULT | {"content": result}] * calls, **options)

        own = _own_format(markers, exchange(1, tools=TOOLS) or render(USER, tools=TOOLS))
        lists_tools = own is not None and "aardvark" in render(USER, tools=TOOLS)
        in_system = own is Phi and "aardvark" in render(SYSTEM | {"tools": "aardvark"}, USER)
        knows_tools = lists_tools or in_system
        # A template's own layout is no use if it would teach the model calls that we cannot read.
        written = exchange(1) if knows_tools or not with_tools else ""
        writes_calls = "capybara" in written
        return cls(
            format=(own if own and (knows_tools or own is Lfm2) else Qwen)(markers),
            lists_tools=lists_tools,
            lists_system_tools=in_system,
            writes_calls=writes_calls,
            writes_several_calls=exchange(2).count("capybara") > 1,
            # Many templates print any role, though their model has never seen "tool".
            writes_results="dugong" in written and (knows_tools or writes_calls),
            writes_data=all("271828" in exchange(1, data) for data in DATA),
            has_system_turn="bandicoot" in render(SYSTEM, USER, tools=None),
        )


def _own_format(markers: Markers, written: str) -> type[Format] | None:
    possible = [format for format in FORMATS if markers.ids.keys() >= set(format.tokens)]
    for format in possible:
        if re.search(format.signature, written):
            return format
    # Phi-4-mini's template and LFM2's first ones never write a call, so only the vocabulary tells.
    silent = (format for format in possible if format in (Lfm2, Phi))
    return None if "capybara" in written else next(silent, None)
