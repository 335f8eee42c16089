"""A stand-in for each way of calling tools: a small vocabulary with the family's markers, and a
template that was written here to behave as the family's does. Llama's and Phi's are published."""

import json
from dataclasses import dataclass

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, trainers

from tests.chat_templates import published

CHATML = r"""
{%- for m in messages %}{{ "<|im_start|>" + m.role + "\n" + m.content + "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif %}"""
QWEN = r"""
{%- if tools %}{{ "<|im_start|>system\n" + tools | tojson + "<|im_end|>\n" }}{% endif %}
{%- for m in messages %}
    {%- if m.role == "tool" %}
        {{- "<|im_start|>user\n<tool_response>\n" ~ m.content ~ "\n</tool_response>" }}
    {%- else %}
        {{- "<|im_start|>" + m.role + "\n" }}
        {%- if m.reasoning_content %}{{ "<think>" + m.reasoning_content + "</think>" }}{% endif %}
        {{- m.content }}
    {%- endif %}
    {%- for call in m.tool_calls or [] %}
        {{- "<tool_call>\n" + call.function | tojson + "\n</tool_call>" }}
    {%- endfor %}
    {{- "<|im_end|>\n" }}
{%- endfor %}
{{- "<|im_start|>assistant\n" ~ note }}
{%- if enable_thinking is false %}{{ "<think>\n\n</think>\n\n" }}{% endif %}
{%- if start_thinking %}{{ "<think>\n" }}{% endif %}"""
MISTRAL = r"""
{%- macro checked(id) %}
    {%- if id is not string or id | length != 9 %}{{ raise_exception("Wrong id") }}{% endif %}
    {{- id }}
{%- endmacro %}
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for m in messages %}
    {%- if m.tool_calls %}
        {%- for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}</s>
    {%- elif m.role == "tool" %}
        {{- "[TOOL_RESULTS]" ~ checked(m.tool_call_id) ~ m.content ~ "[/TOOL_RESULTS]" }}
    {%- else %}[INST]{{ m.content }}[/INST]
    {%- endif %}
{%- endfor %}"""
LISTED = """{{ "[TOOL_CALLS][" if loop.first else ", " }}
{{- dict(f, id=checked(call.id)) | tojson }}{{ "]" if loop.last }}"""
NAMED = "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ checked(call.id) }}[ARGS]{{ f.arguments | tojson }}"
LFM2 = r"""
{%- if tools %}
    {{- "<|im_start|>system\n<|tool_list_start|>" + tools | tojson + "<|tool_list_end|>" }}
    {{- "<|im_end|>\n" }}
{%- endif %}""" + CHATML  # fmt: skip


def as_json(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def qwen(calls):
    return "\n".join(f"<tool_call>\n{as_json(*call)}\n</tool_call>" for call in calls)


def llama(calls):
    return "; ".join(as_json(*call, key="parameters") for call in calls)


def mistral(calls):
    return f"[TOOL_CALLS][{', '.join(as_json(*call) for call in calls)}]"


def named_mistral(calls):
    return "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(given)}" for name, given in calls)


def lfm2(calls):
    each = [f"{n}({', '.join(f'{k}={v!r}' for k, v in given.items())})" for n, given in calls]
    return f"<|tool_call_start|>[{', '.join(each)}]<|tool_call_end|>"


def phi(calls):
    return f"<|tool_call|>[{', '.join(as_json(*call) for call in calls)}]<|/tool_call|>"


@dataclass(frozen=True)
class Family:
    template: str
    write: object  # from (name, arguments) pairs to what the model writes
    control: str  # its control tokens, of which the first ends a reply
    added: str = ""  # its other added tokens


TURNS = "<|im_end|> <|im_start|>"
MISTRALS = "</s> [INST] [/INST] [TOOL_CALLS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]"
MISTRALS += " [/TOOL_RESULTS]"
LLAMAS = "<|eot_id|> <|begin_of_text|> <|start_header_id|> <|end_header_id|> <|python_tag|>"
QWENS = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
LFM2S = "<|tool_call_start|> <|tool_call_end|> <|tool_list_start|> <|tool_list_end|>"
PHI_TURNS = "<|end|> <|endoftext|> <|system|> <|user|> <|assistant|>"
PHIS = "<|tool|> <|/tool|> <|tool_call|> <|/tool_call|> <|tool_response|>"
FAMILIES = {
    "qwen": Family(QWEN, qwen, TURNS, QWENS),
    "untokenised": Family(QWEN, qwen, TURNS),  # a fine-tune that added no tokens
    "plain": Family(CHATML, qwen, TURNS),
    "llama": Family(published("llama3_2"), llama, LLAMAS),
    "mistral": Family(MISTRAL.replace("}CALL{", "}" + LISTED + "{"), mistral, MISTRALS),
    "named_mistral": Family(
        MISTRAL.replace("}CALL{", "}" + NAMED + "{"), named_mistral, MISTRALS + " [CALL_ID] [ARGS]"
    ),
    "lfm2": Family(LFM2, lfm2, f"{TURNS} {LFM2S}"),
    "phi": Family(published("phi4_mini"), phi, PHI_TURNS, PHIS),
}


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


NUMBER = {"type": "integer", "minimum": 0, "maximum": 99}
TOOLS = [tool("add", a=NUMBER, b=NUMBER), tool("add_note", text={"type": "string"})]
HI = [{"role": "user", "content": "Hi"}]
CALLS = [("add", {"a": 1, "b": 2}), ("add_note", {"text": 'é "猫"\n'})]


def write_tokenizer(folder, family, template=None, normalized=False):
    """Its merges cross the borders of JSON's parts, and of markers that are text."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet, show_progress=False)
    corpus = [write(CALLS) for write in (qwen, llama, lfm2)] + ["</think>{ a\n\n"] * 4
    backend.train_from_iterator(corpus, trainer)
    control = family.control.split()
    backend.add_special_tokens(control)
    backend.add_tokens([AddedToken(text, normalized=normalized) for text in family.added.split()])
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": control[1], "eos_token": control[0]}
    config |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    config |= {"chat_template": template or family.template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def as_text(tokenizer, text):
    """Ids that spell a text, with no marker or control token among them."""
    return [token for char in text for token in tokenizer.encode(char, False)]


def writing(llm, script):
    """A logits processor by which a model writes a text or some ids, and then ends. It only
    prefers them, so a mask overrules it."""
    ids = llm.tokenizer.encode(script, False) if isinstance(script, str) else script

    def processor(output, logits):
        logits[ids[len(output)] if len(output) < len(ids) else llm.tokenizer.eos_id] += 1000
        return logits

    return processor


def parsed(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]


def joined(deltas):
    """The (id, name, arguments) of each call, put together as a client would."""
    calls = []
    for delta in deltas:
        if delta.index == len(calls):
            calls.append((delta.id, delta.name, ""))
        else:
            assert (delta.index, delta.id, delta.name) == (len(calls) - 1, None, None)
        calls[-1] = (*calls[-1][:2], calls[-1][2] + delta.arguments)
    return calls
