"""Phi-4-mini's format, a JSON list of calls:

<|tool_call|>[{"name": "add", "arguments": {"a": 1}}]<|/tool_call|>
"""

import json
from collections.abc import Sequence
from typing import Any

from llm_from_scratch.chat.cursor import Cursor, Reader
from llm_from_scratch.chat.formats.format import Calls, Format, Schemas, object_rule
from llm_from_scratch.text.tokenizer import as_token


class Phi(Format):
    opening, closing = "<|tool_call|>", "<|/tool_call|>"
    signature = r"<\|tool_call\|>\s*[\[{]"
    tokens = (opening, closing)

    def read(self, cursor: Cursor, calls: Calls) -> Reader[None]:
        yield from cursor.expect(self.markers[self.opening])
        yield from cursor.accept("[")
        yield from self.read_objects(cursor, calls)
        yield from cursor.accept(self.markers[self.closing])

    def grammar(self, schemas: Schemas, several: bool) -> str:
        more = '(", " call)*' if several else ""
        start = f'start: {self.lark(self.opening)} "[" call {more} "]" {self.lark(self.closing)}'
        return f"{start}\n{object_rule(schemas)}"

    @classmethod
    def write(cls, calls: Sequence[tuple[str, Any]]) -> str:
        """Names and arguments as the model would write them, for a template that does not."""
        listed = json.dumps([{"name": n, "arguments": a} for n, a in calls], ensure_ascii=False)
        return as_token(cls.opening) + listed + as_token(cls.closing)
