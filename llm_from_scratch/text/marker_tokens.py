"""The added tokens that mark tool calls and reasoning."""

import tokenizers

REASONING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
SPELLINGS = (
    *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<|python_tag|>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CONTENT]"),
    *("<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>", "<|tool_response|>"),
    *(f"<|tool_{x}_{end}|>" for x in ("call", "list", "response") for end in ("start", "end")),
    *(spelling for pair in REASONING for spelling in pair),
)


def find_before_normalising(backend: tokenizers.Tokenizer) -> None:
    """As for control tokens: a marker that is looked for after normalising would be found in a
    tool's result, since the normaliser deletes the mark that hides it. One that the
    normaliser would respell is left alone, or its ids would not be those that the model knows."""
    for token in backend.get_added_tokens_decoder().values():
        is_late = token.normalized and token.content in SPELLINGS
        if is_late and backend.normalizer.normalize_str(token.content) == token.content:
            kept = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
            backend.add_tokens([tokenizers.AddedToken(token.content, normalized=False, **kept)])
