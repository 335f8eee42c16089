"""What the formats share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

from llm_from_scratch.chat.cursor import Cursor, Mismatch, Reader
from llm_from_scratch.chat.markers import Markers
from llm_from_scratch.chat.values import Values
from llm_from_scratch.structured.schemas import json_rule

Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's arguments, by its name
Functions = Mapping[str, Mapping[str, Any]]  # as the tools describe them, by name
ANY_TEXT = "(?s:.*)"


class Calls(Protocol):
    """Where a reader reports the call that it is reading."""

    names: Functions

    def name(self, name: str) -> None:
        """It raises Mismatch if there is no such tool."""

    def parameter(self, key: str) -> Any:
        """The schema of one argument of the tool that was named, or None."""

    def write(self, arguments: str) -> None:
        """More of the arguments' JSON, of which the last brace is left to `end`."""

    def end(self) -> None: ...


class Format(ABC):
    opening: ClassVar[str]  # the marker before a call
    signature: ClassVar[str]  # a pattern that finds it in what a template writes
    tokens: ClassVar[tuple[str, ...]] = ()  # the markers that must be tokens

    def __init__(self, markers: Markers) -> None:
        self.markers = markers

    def opens(self, cursor: Cursor, first: bool) -> Reader[bool]:
        """Whether a call may start here. `first` says that nothing has come before."""
        return cursor.sees(self.markers[self.opening])

    @abstractmethod
    def read(self, cursor: Cursor, calls: Calls) -> Reader[None]:
        """From where `opens` held, read the calls that belong together."""

    @abstractmethod
    def grammar(self, schemas: Schemas, several: bool) -> str:
        """Lark for a reply that is nothing but calls."""

    def open_grammar(self, schemas: Schemas, several: bool) -> str | None:
        """Lark for any reply whose calls are valid, if no single token tells where they start."""
        return None

    def lark(self, marker: str) -> str:
        ids = self.markers.ids
        return f"<[{ids[marker]}]>" if marker in ids else literal(marker)

    def read_objects(self, cursor: Cursor, calls: Calls) -> Reader[None]:
        """A JSON list of calls, from after its opening bracket."""
        yield from self.read_object(cursor, calls)
        while (yield from cursor.accept(",")):
            yield from self.read_object(cursor, calls)
        yield from cursor.accept("]")

    def read_object(self, cursor: Cursor, calls: Calls, marked: bool = True) -> Reader[None]:
        """{"name": ..., "arguments": {...}}, in any order. Only a call that has been `marked` as
        one may leave out its arguments."""
        seen: set[str] = set()

        def string() -> Reader[str]:
            parts: list[str] = []
            yield from Values(cursor, self.markers, parts.append).string()
            return str(json.loads("".join(parts)))

        def member() -> Reader[None]:
            key = yield from string()
            key = {"parameters": "arguments", "function": "name"}.get(key, key)
            if key in seen or key not in ("name", "arguments", "type", "id"):
                raise Mismatch
            seen.add(key)
            yield from cursor.expect(":")
            if key == "arguments":
                yield from Values(cursor, self.markers, calls.write).members()
            elif key == "name":
                calls.name((yield from string()))
            else:
                yield from string()

        yield from cursor.expect("{")
        yield from Values(cursor, self.markers, lambda comma: None).items(member, "}")
        if "name" not in seen or not (marked or "arguments" in seen):
            raise Mismatch
        if "arguments" not in seen:
            calls.write("{")
        calls.end()


def read_name(cursor: Cursor, calls: Calls, *endings: str) -> Reader[str]:
    """A tool's name without quotes, and whichever ending follows it."""
    for name in calls.names:
        for ending in endings:
            if (yield from cursor.accept(name + ending)):
                calls.name(name)
                return ending
    raise Mismatch


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def call_rule(schemas: Schemas, before: Mapping[str, str], after: str = "") -> str:
    """The rule `call`: for any one tool, some Lark, its arguments as JSON, and some more."""
    calls = [f"{before[name]} arguments_{at} {after}" for at, name in enumerate(schemas)]
    rules = [f"arguments_{at}: {json_rule(schema)}" for at, schema in enumerate(schemas.values())]
    return "\n".join(["call: " + " | ".join(calls), *rules])


def object_rule(schemas: Schemas, key: str = "arguments", after: str = '"}"') -> str:
    """The rule `call`, for what `read_object` reads."""
    before = {name: literal(f'{{"name": {literal(name)}, "{key}": ') for name in schemas}
    return call_rule(schemas, before, after)
