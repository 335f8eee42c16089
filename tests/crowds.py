"""One batch that is chunked, preempted, shares a prefix and verifies drafts, all at once."""

from llm_from_scratch import LLM, SamplingParams
from tests.speculation.proposers import Knowing, always_draft
from tests.standins import assert_idle, random_prompt

SIZES = {"block_size": 3, "num_blocks": 14, "max_num_batched_tokens": 11, "max_model_len": 64}
SHARED = random_prompt(10)
PROMPTS = [SHARED + random_prompt(own, seed=own) for own in (1, 2, 3, 14)]


def greedy(count):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)


def run(llm, judge):
    llm.generate([SHARED], greedy(1))  # so that the prefix is there to be shared
    completions = llm.generate(PROMPTS, greedy(12))
    for completion in completions:
        judge.assert_greedy(completion)
    assert llm.engine.scheduler.preemptions > 0
    assert max(completion.cached_tokens for completion in completions) >= 9
    assert len({token for completion in completions for token in completion.token_ids}) > 4
    assert_idle(llm)
    return completions


def assert_crowd_matches(model, judge, backend):
    """Without drafts, and then with drafts of which some guesses are wrong."""
    options = SIZES | {"backend": backend, "dtype": "float32"}
    with LLM(model, **options) as llm:
        drafts = {"method": Knowing(run(llm, judge), slips=0.3), "num_speculative_tokens": 3}
    with LLM(model, speculative_config=drafts, **options) as llm:
        done = run(always_draft(llm), judge)
    assert 0 < sum(c.accepted_tokens for c in done) < sum(c.drafted_tokens for c in done)
