"""Mistral's formats, from the oldest to the newest. An id that the model writes is passed over.

[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}
[TOOL_CALLS]add[ARGS]{"a": 1}
"""

from typing import ClassVar

from llm_from_scratch.chat.calls import ID_LENGTH
from llm_from_scratch.chat.cursor import Cursor, Reader
from llm_from_scratch.chat.formats.format import (
    Calls,
    Format,
    Schemas,
    call_rule,
    literal,
    object_rule,
    read_name,
)
from llm_from_scratch.chat.values import Values

ID = f"[a-zA-Z0-9]{{{ID_LENGTH}}}"


class Mistral(Format):
    """The list. It reads the newer formats too, as a file may have another version's template."""

    opening = "[TOOL_CALLS]"
    signature = r"\[TOOL_CALLS\]\s*\["
    tokens: ClassVar[tuple[str, ...]] = (opening,)

    def read(self, cursor: Cursor, calls: Calls) -> Reader[None]:
        yield from cursor.expect(self.markers[self.opening])
        if (yield from cursor.accept("[")):
            yield from self.read_objects(cursor, calls)
            return
        call_id, arguments = self.markers["[CALL_ID]"], self.markers["[ARGS]"]
        if (yield from read_name(cursor, calls, call_id, arguments)) == call_id:
            yield from cursor.run(str.isalnum)
            yield from cursor.expect(arguments)
        yield from Values(cursor, self.markers, calls.write).members()
        calls.end()

    def grammar(self, schemas: Schemas, several: bool) -> str:
        more = '(", " call)*' if several else ""
        call = object_rule(schemas, after=rf'/(, "id": "{ID}")?\}}/')
        return f'start: {self.lark(self.opening)} " "? "[" call {more} "]"\n{call}'


class NamedMistral(Mistral):
    signature = r"\[TOOL_CALLS\]called\[(CALL_ID|ARGS)\]"
    tokens = ("[TOOL_CALLS]", "[ARGS]")

    def grammar(self, schemas: Schemas, several: bool) -> str:
        call_id = f"({self.lark('[CALL_ID]')} /{ID}/)?" if "[CALL_ID]" in self.markers.ids else ""
        before = {name: f"{literal(name)} {call_id} {self.lark('[ARGS]')}" for name in schemas}
        start = f"start: ({self.lark(self.opening)} call){'+' if several else ''}"
        return f"{start}\n{call_rule(schemas, before)}"
