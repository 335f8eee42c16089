import gc

import pytest
import torch

from llm_from_scratch import LLM, LLMError, SamplingParams
from llm_from_scratch.kernels.recording import Recording
from llm_from_scratch.kernels.simd.runtime.replay import NativeCalls, capture
from tests.kernels.simd.helpers import SIMD, ints, same
from tests.standins import SHAPES, assert_idle, random_prompt


def test_a_replay_repeats_kernels_and_whatever_pytorch_did_between_them():
    x, counts = torch.randn(2, 40), torch.zeros(3)

    def step():
        total = SIMD.add(x * 2, x[:, :1].expand(2, 40))  # the launcher copies the second
        total += torch.ones(40)
        total[0, 1] = total[1, 2]
        torch.relu_(total)
        torch.neg(total, out=total)
        counts[ints([1])] += 1
        return SIMD.silu_mul(*torch.cat([total, x]).sort().values.view(2, 2, 40))

    replay, result = capture(step)
    gc.collect()
    bystanders = [torch.full((2, 40), 7.0) for _ in range(50)]  # these would take freed memory
    x.normal_()
    replay()
    assert counts.tolist() == [0, 2, 0]
    same(result, step())
    assert all(tensor.eq(7).all() for tensor in bystanders)


def test_a_step_that_reads_a_value_cannot_be_recorded():
    x = torch.ones(1, 4)
    with pytest.raises(LLMError, match="cannot be replayed"):
        capture(lambda: SIMD.add(x, x) if x.sum() > 0 else x)


def test_an_index_out_of_range_is_refused_in_a_replay_too():
    ids, table = ints([2]), torch.randn(3, 8)
    replay, _ = capture(lambda: SIMD.embedding(ids, table))
    ids[0] = 3
    with pytest.raises(LLMError, match="embedding_kernel"):
        replay()


@pytest.mark.parametrize("name", SHAPES)
def test_a_greedy_step_is_one_call_of_machine_code(standin, name, monkeypatch):
    llm, replayed = LLM(standin(name), backend="simd"), []
    replay = Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self: replayed.append(self) or replay(self))
    llm.generate(random_prompt(5), SamplingParams(max_tokens=2, temperature=0))
    [recording] = replayed
    assert [type(call.function) for call in recording.calls] == [NativeCalls]


@pytest.mark.parametrize("name", SHAPES)
def test_replayed_steps_give_exactly_what_eager_ones_do(standin, name):
    prompts = [random_prompt(3 + 5 * i, seed=i) for i in range(6)]
    options = [{}, {"temperature": 0.8, "top_p": 0.9}, {"presence_penalty": 2, "logprobs": 2}]
    params = [
        SamplingParams(max_tokens=3 + 4 * i, seed=i, **{"temperature": 0} | options[i % 3])
        for i in range(6)
    ]
    replayed, eager = (LLM(standin(name), backend="simd", enforce_eager=e) for e in (False, True))
    for ours, theirs in zip(*(m.generate(prompts, params) for m in (replayed, eager)), strict=True):
        assert (ours.token_ids, ours.logprobs) == (theirs.token_ids, theirs.logprobs)
    assert {shape.rows for shape, _ in replayed.engine.runner.graphs.captured} == {1, 2, 3, 4}
    assert eager.engine.runner.graphs is None
    assert_idle(replayed)
