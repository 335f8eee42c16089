import pytest
import torch

from llm_from_scratch import LLM, SamplingParams, load_ops
from tests.standins import random_prompt


@pytest.mark.parametrize(("replaced", "last"), [(False, [1]), (True, [8, 3])])
def test_the_last_feed_forward_gets_only_rows_with_logits_unless_an_op_is_replaced(
    standin, monkeypatch, replaced, last
):
    ops, rows = load_ops("reference"), {}
    ops = ops.replace(add=torch.add) if replaced else ops
    llm, prompt = LLM(standin("llama3"), ops=ops, max_num_batched_tokens=8), random_prompt(11)
    expected, norm_gate = llm.logits(prompt)[-1].log_softmax(0), ops.norm_gate

    def watched(x, norm, *rest):
        rows.setdefault(id(norm), []).append(len(x))
        return norm_gate(x, norm, *rest)

    monkeypatch.setitem(vars(llm.model.ops), "norm_gate", watched)
    [done] = llm.generate(prompt, SamplingParams(max_tokens=1, temperature=0, logprobs=3))
    assert list(rows.values()) == [[8, 3]] * (llm.config.num_layers - 1) + [last]
    for token, logprob in done.logprobs[0].items():
        assert logprob == pytest.approx(expected[token].item(), abs=1e-4)
