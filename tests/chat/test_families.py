"""The newer families' published chat templates, on vocabularies that have their published rules."""

import json
import shutil
from functools import cache
from itertools import takewhile
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from jinja2 import TemplateError
from transformers import AutoTokenizer

from llm_from_scratch import LLM, Chat, LLMError, SamplingParams
from llm_from_scratch.chat.formats.lfm2 import Lfm2
from llm_from_scratch.chat.formats.mistral import Mistral
from llm_from_scratch.chat.formats.phi import Phi
from llm_from_scratch.chat.formats.qwen import Qwen
from llm_from_scratch.chat.formats.qwen_xml import QwenXml
from llm_from_scratch.chat.model import ChatModel
from llm_from_scratch.core.config_file import ConfigFile
from llm_from_scratch.text.gguf_tokenizer import gguf_tokenizer
from llm_from_scratch.text.load import read_tokenizer
from llm_from_scratch.writers.to_gguf import write_gguf
from tests.chat.families import CALLS, HI, TOOLS, lfm2, parsed, phi, qwen, tool, writing
from tests.chat.test_parsing import CUTS, STRINGS, VALUES
from tests.chat.test_prompts import history
from tests.standins import SMALL, write_standin
from tests.text.published import FAMILIES, SIZE, as_gguf, write_published


class Expected(NamedTuple):
    family: str
    format: type
    tools: str  # what the template lays out itself: "calls" and all, only their "list", or "none"
    shows_reasoning: bool = False


TEMPLATES = {
    "qwen3": Expected("qwen3_moe", Qwen, "calls", True),
    "qwen3_thinking_2507": Expected("qwen3_moe", Qwen, "calls", True),
    "qwen3_coder": Expected("qwen3_moe", QwenXml, "calls"),
    "qwen3_5_nothink": Expected("qwen3_5", QwenXml, "calls", True),
    "qwen3_5_think": Expected("qwen3_5", QwenXml, "calls", True),
    "smollm3_v2": Expected("smollm3", Qwen, "list"),
    "lfm2": Expected("lfm2_moe", Lfm2, "list"),
    "lfm2_v2": Expected("lfm2_moe", Lfm2, "calls"),
    "lfm2_v3": Expected("lfm2_moe", Lfm2, "list"),
    "lfm2_2_5_v5": Expected("lfm2_moe", Lfm2, "calls", True),
    "phi4_mini": Expected("phi3", Phi, "none"),
    "gemma3": Expected("gemma3_text", Qwen, "none"),
    "mistral_v3": Expected("mixtral", Qwen, "none"),
    "mistral_v2": Expected("mixtral", Qwen, "none"),
    "mistral_7b_v0_3": Expected("mixtral", Mistral, "calls"),
}
each_template = pytest.mark.parametrize("template", TEMPLATES)
each_form = pytest.mark.parametrize("form", ["folder", "gguf"])

TURN_ENDS = ("<|im_end|>", "<|end|>", "<end_of_turn>", "</s>")
PHI_SYSTEM = "You are a helpful assistant with some tools."
SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\n Hello, 猫 "}
TURNS = [*HI, ANSWER, {"role": "user", "content": "\n What's 1234 < e\u0301?  "}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda t: write_published(tmp_path_factory.mktemp(t), TEMPLATES[t].family, t))


@pytest.fixture(scope="module")
def chats(folders):
    @cache
    def load(template, form="folder"):
        folder = folders(template)
        if form == "folder":
            return ChatModel(read_tokenizer(folder), None, SIZE, [])
        keys = ConfigFile(as_gguf(folder, TEMPLATES[template].family), folder)
        return ChatModel(gguf_tokenizer(keys), None, SIZE, [])

    return load


@pytest.fixture(scope="module")
def theirs(folders):
    load = cache(lambda template: AutoTokenizer.from_pretrained(folders(template)))
    return lambda template, messages, **options: load(template).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


def encode(chat_model, messages, tools=None, **variables):
    turns, more = chat_model.lay_out(Chat(messages, tools=tools, chat_template_kwargs=variables))
    return chat_model.markers.tokenizer.encode_chat(turns, **more)


def prompt(chat_model, messages, tools=None, **variables):
    turns, more = chat_model.lay_out(Chat(messages, tools=tools))
    return chat_model.markers.tokenizer.render_chat(turns, **more, **variables)


def reply(chat_model, prompt_ids, written):
    """The reasoning, text and calls in what a model writes, up to the end of its turn."""
    tokenizer = chat_model.markers.tokenizer
    ends = {at for at, text in tokenizer.control_tokens.items() if text in TURN_ENDS}
    ids = takewhile(lambda at: at not in ends, tokenizer.encode(written, False))
    stream = chat_model.stream(Chat(HI, tools=TOOLS), prompt_ids, SamplingParams())
    text = "".join(map(stream.push, ids)) + stream.flush()
    return stream.parser.reasoning, text, parsed(stream.parser.tool_calls)


@each_template
@pytest.mark.parametrize("thinking", [{}, {"enable_thinking": True}, {"enable_thinking": False}])
def test_a_chat_has_the_text_and_ids_that_transformers_gives(chats, theirs, template, thinking):
    with_system = [] if template == "mistral_v3" else [[SYSTEM, *HI], [SYSTEM, *TURNS]]
    for messages in (HI, TURNS, *with_system):
        text = theirs(template, messages, tokenize=False, **thinking)
        assert prompt(chats(template), messages, **thinking) == text
        assert prompt(chats(template, "gguf"), messages, **thinking) == text
        ids = theirs(template, messages, **thinking)
        assert encode(chats(template), messages, **thinking) == ids


@pytest.mark.parametrize(
    ("template", "messages", "reason"),
    [
        ("gemma3", HI * 2, "must alternate"),
        ("mistral_v3", [SYSTEM, *HI], "must alternate"),
        ("qwen3_5_think", [*HI, SYSTEM], "must be at the beginning"),
    ],
)
def test_a_templates_refusal_is_passed_on(chats, theirs, template, messages, reason):
    with pytest.raises(TemplateError, match=reason):
        theirs(template, messages)
    with pytest.raises(LLMError, match=reason):
        encode(chats(template), messages)


@pytest.mark.parametrize("template", [t for t in TEMPLATES if TEMPLATES[t].tools != "none"])
def test_tools_calls_and_results_have_the_ids_that_transformers_gives(chats, theirs, template):
    """Where a template drops calls, transformers is given them as the assistant's text."""
    expected, calls = TEMPLATES[template], [CALLS[0], ("add", {"a": [True, None], "b": {}})]
    ours = as_given = [SYSTEM, *history(calls)]
    if expected.tools == "list":
        text = (lfm2 if expected.format is Lfm2 else qwen)(calls)
        as_given = [*ours[:2], {"role": "assistant", "content": text}, *ours[3:]]
    for end in (2, None):
        ids = theirs(template, as_given[:end], tools=TOOLS)
        assert encode(chats(template), ours[:end], TOOLS) == ids


@pytest.mark.parametrize("system", [[], [SYSTEM]])
def test_phi_has_its_tools_in_the_system_message_as_its_model_card_says(chats, theirs, system):
    first = system[0] if system else SYSTEM | {"content": PHI_SYSTEM}
    first = first | {"tools": json.dumps([tool["function"] for tool in TOOLS])}
    user, _, *results = messages = history(CALLS)
    as_given = [first, user, {"role": "assistant", "content": phi(CALLS)}, *results]
    assert encode(chats("phi4_mini"), [*system, *messages], TOOLS) == theirs("phi4_mini", as_given)


@each_template
@pytest.mark.parametrize("tools", [TOOLS, None])
def test_tools_calls_and_results_of_any_type_are_shown(chats, template, tools):
    *start, last = history(CALLS)
    for result in ("is 404", {"is": 404}, [{"text": "is", "number": 404}], [404], 404):
        text = prompt(chats(template), [*start, last | {"content": result}], tools)
        assert text.index("猫") < text.index("result 0") < text.index("404")
        assert ("Does add_note." in text) == bool(tools)
    for result in (0, False, []):
        text = prompt(chats(template), [*start, last | {"content": result}], tools)
        assert text != prompt(chats(template), [*start, last | {"content": ""}], tools)


@each_template
@each_form
def test_the_turn_that_it_lays_out_is_read_back(chats, template, form):
    chat_model, expected = chats(template, form), TEMPLATES[template]
    calls = [*CALLS, ("add", {"a": [True, None, "'"], "b": {"c": -1.5}})]
    user, turn, *_ = history(calls, ids=["1", "2", "3"])
    thinking = {"enable_thinking": True}
    before = prompt(chat_model, [user], TOOLS, **thinking)
    messages = [user, turn | {"reasoning": "Hm."}]
    after = prompt(chat_model, messages, TOOLS, add_generation_prompt=False, **thinking)
    assert type(chat_model.template().format) is expected.format
    assert after.startswith(before)
    found = reply(chat_model, encode(chat_model, [user], TOOLS, **thinking), after[len(before) :])
    assert found == ("Hm." if expected.shows_reasoning else None, "", calls)


@each_form
@pytest.mark.parametrize(
    ("template", "variables", "opening"),
    [
        ("qwen3", {}, "<think>\n"),
        ("qwen3", {"enable_thinking": False}, None),
        ("qwen3_thinking_2507", {}, ""),
        ("qwen3_5_nothink", {}, None),
        ("qwen3_5_nothink", {"enable_thinking": True}, ""),
        ("qwen3_5_think", {}, ""),
        ("qwen3_5_think", {"enable_thinking": False}, None),
        ("smollm3_v2", {}, "<think>\n"),
        ("smollm3_v2", {"enable_thinking": False}, None),
        ("lfm2_2_5_v5", {}, ""),
        ("gemma3", {}, None),
    ],
)
def test_reasoning_is_set_apart_only_if_it_is_on(chats, form, template, variables, opening):
    """`opening` is what is left for the model to write, or None if it is not to reason."""
    chat_model = chats(template, form)
    written = ("<think>" if opening is None else opening) + "Hm.\n</think>\n\nHello"
    expected = (None, written, []) if opening is None else ("Hm.", "Hello", [])
    assert reply(chat_model, encode(chat_model, HI, **variables), written) == expected


@each_template
@each_form
def test_a_prompt_has_one_bos_or_none_and_only_the_templates_control_tokens(chats, template, form):
    chat_model, bos = chats(template, form), FAMILIES[TEMPLATES[template].family].bos
    tokenizer = chat_model.markers.tokenizer

    def control(text):
        messages = history([("add", {"a": text})], result=text)
        ids = encode(chat_model, [HI[0] | {"content": text}, *messages[1:]], [tool(text)])
        assert tokenizer.decode(ids).count(text) >= 4
        return [tokenizer.token(at) for at in ids if at in tokenizer.control_tokens]

    plain = control("harmless")
    assert control("".join(tokenizer.control_tokens.values())) == plain
    assert plain.count(bos) == (plain[0] == bos) == bool(bos)
    if bos:  # as when a client lays the chat out itself
        ids = tokenizer.encode(prompt(chat_model, HI))
        assert [tokenizer.token(at) for at in ids].count(bos) == 1


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    return write_standin(folder, **SMALL, vocab_size=SIZE, num_hidden_layers=1)


@each_form
@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_stops_where_its_template_would_end_the_turn(
    folders, weights, tmp_path, family, form
):
    """The weights, a Llama's, play no part. A GGUF file names only the tokenizer's EOS."""
    model = shutil.copytree(folders(FAMILIES[family].template), tmp_path / "model")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(weights / name, model)
    if form == "gguf":
        model = write_gguf(model, tmp_path / "model.gguf")
    with LLM(model, backend="reference", device="cpu", max_model_len=2048) as llm:
        answered = [*HI, {"role": "assistant", "content": "Hello"}]
        ending = llm.tokenizer.render_chat(answered, False).rpartition("Hello")[2]
        script = llm.tokenizer.encode(f"Hello{ending}more", False)
        params = SamplingParams(temperature=0, logits_processors=[writing(llm, script)])
        done = llm.chat(HI, params)
        last = llm.tokenizer.token(done.token_ids[-1])
    assert (done.text, done.finish_reason) == ("Hello", "stop")
    assert ending.startswith(last)


def xml(calls):
    def parameter(key, value):
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        return f"<parameter={key}>\n{text}\n</parameter>\n"

    functions = (f"<function={n}>\n" + "".join(map(parameter, a, a.values())) for n, a in calls)
    return "\n".join(f"<tool_call>\n{function}</function>\n</tool_call>" for function in functions)


def read(chat_model, written, tools=TOOLS, cuts=()):
    parser = chat_model.stream(Chat(HI, tools=tools), [], SamplingParams()).parser
    marked, cuts = chat_model.markers.marked(written), sorted(cuts)
    text = "".join(parser.push(marked[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True))
    text += parser.end(False)
    return text, parsed(parser.tool_calls)


@settings(max_examples=60)
@given(STRINGS, VALUES.filter(lambda value: not isinstance(value, str)), CUTS)
def test_xml_arguments_are_read_back_however_they_are_split(chats, text, value, cuts):
    tools, calls = [tool("f", a={"type": "string"}, b={})], [("f", {"a": text, "b": value})] * 2
    assert read(chats("qwen3_5_think"), "So:\n\n" + xml(calls), tools, cuts) == ("So:", calls)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"enum": ["12", "true"]}, "12", "12"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "12 or so", "12 or so"),
        ({"type": "boolean"}, "true", True),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({}, '"quoted"', '"quoted"'),
        (True, "", ""),
        ({"type": "string"}, "</function></tool_call>", "</function></tool_call>"),
    ],
)
def test_the_schema_says_what_an_xml_value_is(chats, schema, written, value):
    found = read(chats("qwen3_5_think"), xml([("f", {"a": written})]), [tool("f", a=schema)])
    assert found == ("", [("f", {"a": value})])


def test_a_call_that_a_grammar_held_to_json_is_read_too(chats):
    assert read(chats("qwen3_5_think"), qwen(CALLS)) == ("", CALLS)


@pytest.mark.parametrize("written", [xml([("other", {})]), xml(CALLS[:1]).replace("</fun", "<fun")])
def test_a_broken_xml_call_is_text(chats, written):
    assert read(chats("qwen3_5_think"), written) == (written, [])
