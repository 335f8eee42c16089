"""The parsers, with no model. Their oracles are json.dumps and repr, which write the calls."""

import json
from itertools import pairwise
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_from_scratch import Chat, SamplingParams
from llm_from_scratch.chat.model import ChatModel
from llm_from_scratch.text.load import read_tokenizer
from tests.chat.families import (
    CALLS,
    FAMILIES,
    HI,
    TOOLS,
    as_text,
    joined,
    lfm2,
    llama,
    parsed,
    qwen,
    write_tokenizer,
)

MARKERS = sorted({m for f in FAMILIES.values() for m in f"{f.control} {f.added}".split()})
BITS = [*"{}[]()\"',:;=\\ \n1é猫", "add", "add(", '"name": "add"', '"arguments": {', "**", "Hi"]
STRINGS = st.lists(st.sampled_from(BITS) | st.characters(codec="utf-8"), max_size=5).map("".join)
SCALARS = st.none() | st.booleans() | st.integers() | STRINGS
VALUES = st.recursive(
    SCALARS | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(STRINGS, inner, max_size=3),
    max_leaves=5,
)
ARGUMENTS = st.dictionaries(st.sampled_from(["a", "b_2", "from", "name"]), VALUES, max_size=3)
ANY_CALLS = st.lists(
    st.tuples(st.sampled_from(["add", "add_note"]), ARGUMENTS), min_size=1, max_size=3
)
CUTS = st.lists(st.integers(0, 200), max_size=30)


class Reply(NamedTuple):
    text: str
    calls: list  # (name, arguments as text)
    reasoning: str | None
    streamed: list  # the same, from the deltas


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    def make(name, family):
        tokenizer = read_tokenizer(write_tokenizer(tmp_path_factory.mktemp(name), family))
        return ChatModel(tokenizer, None, tokenizer.vocab_size, [tokenizer.eos_id])

    return {name: make(name, family) for name, family in FAMILIES.items()}


def read(chat_model, written, cuts=(), cut_short=False, **options):
    """Give a parser a text in pieces. The text's markers are tokens, if the model has those."""
    parser = chat_model.stream(Chat(HI, tools=TOOLS, **options), [], SamplingParams()).parser
    marked = chat_model.markers.marked(written)
    text, reasoning, deltas = "", "", []
    for start, end in pairwise([0, *sorted(cuts), max([len(marked), *cuts]), None]):
        text += parser.end(cut_short) if end is None else parser.push(marked[start:end])
        thought, more = parser.take()
        reasoning, deltas = reasoning + thought, deltas + more
    assert (reasoning or None) == parser.reasoning
    whole = [tuple(vars(call).values()) for call in parser.tool_calls]
    assert joined(deltas)[: len(whole)] == whole
    streamed = [call[1:] for call in joined(deltas)]
    return Reply(text, [call[1:] for call in whole], parser.reasoning, streamed)


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def shown(chat_model, written):
    """The text of a reply that was not parsed."""
    tokenizer = chat_model.markers.tokenizer
    return tokenizer.decode(tokenizer.encode(written, False), skip_special_tokens=True)


@settings(max_examples=40)
@given(ANY_CALLS, CUTS)
def test_calls_are_read_back_however_they_are_split(chats, name, calls, cuts):
    reply = read(chats[name], FAMILIES[name].write(calls), cuts)
    assert (reply.text, loaded(reply.calls), reply.streamed) == ("", calls, reply.calls)


@settings(max_examples=80)
@given(ANY_CALLS, CUTS, st.booleans(), st.booleans(), st.data())
def test_a_damaged_reply_is_read_the_same_however_it_is_split(
    chats, name, calls, cuts, cut_short, several, data
):
    written = data.draw(st.sampled_from(["", "<think>a b</think>"])) + FAMILIES[name].write(calls)
    for _ in range(data.draw(st.integers(0, 3))):
        at, lost = data.draw(st.integers(0, len(written))), data.draw(st.sampled_from([0, 1, 999]))
        written = written[:at] + data.draw(st.sampled_from(BITS + MARKERS)) + written[at + lost :]
    options = {"cut_short": cut_short, "parallel_tool_calls": several}
    whole = read(chats[name], written, **options)
    assert read(chats[name], written, cuts, **options) == whole
    assert read(chats[name], written, range(len(written)), **options) == whole
    finished = whole.calls[:-1] if cut_short else whole.calls
    assert all(isinstance(arguments, dict) for _, arguments in loaded(finished))
    for _, arguments in whole.streamed[len(whole.calls) :]:
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)
    if not whole.calls and "think>" not in written:
        assert whole.text == chats[name].markers.shown(chats[name].markers.marked(written))


def test_arguments_stream_as_they_are_written(chats, name):
    written = FAMILIES[name].write([("add_note", {"text": "one two"})])
    parser = chats[name].stream(Chat(HI, tools=TOOLS), [], SamplingParams()).parser
    assert parser.push(chats[name].markers.marked(written.partition("two")[0])) == ""
    [(_, called, arguments)] = joined(parser.take()[1])
    assert (called, arguments) == ("add_note", '{"text": "one ')


def test_text_round_calls_is_kept(chats, name):
    tag = "<|python_tag|>" if name == "llama" else ""
    reply = read(chats[name], f" Let me see.\n{tag}{FAMILIES[name].write(CALLS)}\nDone.\n")
    assert (reply.text, loaded(reply.calls)) == (" Let me see.\nDone.", CALLS)


def test_an_unknown_tool_stays_text(chats, name):
    written = FAMILIES[name].write([("added", {"a": 1})])
    assert read(chats[name], written) == (shown(chats[name], written), [], None, [])


@pytest.mark.parametrize("broken", ["", "1 2", "one", "[1}", '"\\u12"', "NaN", "[" * 2000])
def test_a_call_that_goes_wrong_becomes_text_with_all_that_follows(chats, name, broken):
    written = FAMILIES[name].write([("add", {"a": 77}), *CALLS]).replace("77", broken)
    reply = read(chats[name], written)
    assert (reply.text, reply.calls) == (shown(chats[name], written), [])


def test_a_call_that_is_cut_short_is_kept_only_if_tokens_ran_out(chats, name):
    written = FAMILIES[name].write([("add_note", {"text": "one two"})]).partition("two")[0]
    partial = [("add_note", '{"text": "one ')]
    assert read(chats[name], written, cut_short=True) == ("", partial, None, partial)
    assert read(chats[name], written) == (shown(chats[name], written), [], None, partial)
    unnamed = written.partition("_note")[0]
    assert read(chats[name], unnamed, cut_short=True)[:2] == (shown(chats[name], unnamed), [])


def test_a_marker_inside_a_string_is_its_spelling(chats, name):
    calls = [("add_note", {"text": " ".join(MARKERS) + FAMILIES[name].write(CALLS)})]
    reply = read(chats[name], FAMILIES[name].write(calls))
    assert (reply.text, loaded(reply.calls)) == ("", calls)


@pytest.mark.parametrize("name", ["qwen", "mistral", "named_mistral", "lfm2", "llama", "phi"])
def test_text_that_spells_a_markers_token_opens_nothing(chats, name):
    tokenizer = chats[name].markers.tokenizer
    written = ("<|python_tag|>" if name == "llama" else "") + FAMILIES[name].write(CALLS)
    for ids, calls in ((tokenizer.encode(written), CALLS), (as_text(tokenizer, written), [])):
        stream = chats[name].stream(Chat(HI, tools=TOOLS), [], SamplingParams())
        text = "".join(map(stream.push, ids)) + stream.flush()
        assert (text, parsed(stream.parser.tool_calls)) == ("" if calls else written, calls)


@pytest.mark.parametrize(
    "written",
    [
        f"You could send {llama(CALLS[:1])} to it.",
        '{"name": "Ada", "parameters": {}}',
        '{"name": "add"}',
        '{"name": "add", "description": "Adds.", "parameters": {"type": "object"}}',
        '{"sum": 3}\n',
        "<|python_tag|>print(1 + 2)",
    ],
)
def test_llamas_other_json_stays_text(chats, written):
    assert read(chats["llama"], written) == (shown(chats["llama"], written), [], None, [])


@pytest.mark.parametrize(
    ("name", "written", "arguments"),
    [
        # As llama-models documents it.
        (
            "llama",
            '<|python_tag|>{\n "type": "function",\n "name": "add",\n "parameters": {}\n}',
            {},
        ),
        ("qwen", '<tool_call>{"arguments":{"a":1},"name":"add"}', {"a": 1}),
        ("qwen", '<tool_call>{"name": "add"}</tool_call>', {}),
        ("plain", '<tool_call>{"name": "add", "arguments": {}}\n</tool_', {}),
        ("mistral", '[TOOL_CALLS] [{"name": "add", "arguments": {}, "id": "abcdefghi"}]', {}),
        ("named_mistral", '[TOOL_CALLS]add[CALL_ID]abcdefghi[ARGS]{"a": 1}', {"a": 1}),
        ("phi", '<|tool_call|>{"name": "add", "arguments": {}}<|/tool_call|>', {}),
        ("lfm2", "<|tool_call_start|>[add( a = (1., +2, true,), ),]", {"a": [1.0, 2, True]}),
        ("lfm2", '<|tool_call_start|>add(a="""1\n"\\d\\x41""")', {"a": '1\n"\\dA'}),
        ("lfm2", r"<|tool_call_start|>add(a='\012\0\1018', b=(1,))", {"a": "\n\0A8", "b": [1]}),
        ("lfm2", "<|tool_call_start|>[add(**{'a b': None})]<|tool_call_end|>", {"a b": None}),
        ("lfm2", '<|tool_call_start|>[{"name": "add", "arguments": {"a": 1}}]', {"a": 1}),
    ],
)
def test_other_ways_of_writing_a_call(chats, name, written, arguments):
    reply = read(chats[name], written)
    assert (reply.text, loaded(reply.calls)) == ("", [("add", arguments)])


@pytest.mark.parametrize("arguments", ["a=len('x')", "1, 2", "a=1 + 2", "a=b", "a=1e999j", "a=(1)"])
def test_python_that_is_not_a_literal_is_not_run(chats, arguments):
    reply = read(chats["lfm2"], lfm2([("add", {})]).replace("()", f"({arguments})"))
    assert reply[:2] == (f"[add({arguments})]", [])


def test_a_call_may_follow_text_that_only_looked_like_one(chats):
    before = "I write <tool_call> first.\n" + qwen([("subtract", {})])
    reply = read(chats["qwen"], f"{before}\n{qwen(CALLS)}")
    assert (reply.text, loaded(reply.calls)) == (before, CALLS)


@pytest.mark.parametrize("name", ["qwen", "untokenised"])
@pytest.mark.parametrize(
    ("written", "reasoning", "text"),
    [
        ("<think>\nOne.\n\nTwo.\n</think>\n\nThree.\n", "One.\n\nTwo.", "Three.\n"),
        ("\n<think>\n\n</think>\n\nThree.", None, "Three."),
        ("<think>One </thin", "One </thin", ""),
        (f"<think>{qwen(CALLS)}</think>", qwen(CALLS), ""),
        (" I <think>so</think>.", None, " I <think>so</think>."),
    ],
)
def test_reasoning_is_what_opens_a_reply(chats, name, written, reasoning, text):
    for cuts in ((), range(len(written))):
        assert read(chats[name], written, cuts) == (text, [], reasoning, [])


def test_a_model_that_does_not_reason_keeps_the_tags(chats):
    assert read(chats["plain"], "<think>a</think>b") == ("<think>a</think>b", [], None, [])
