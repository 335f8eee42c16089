"""The scheduler with its side pools, and no model. Each place in memory holds the very tokens that
it was computed from, so any wrong read shows."""

import random
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from llm_from_scratch import SamplingParams
from llm_from_scratch.core.engine.limits import Limits
from llm_from_scratch.engine.generation import Generation
from llm_from_scratch.engine.pools import windows
from llm_from_scratch.engine.pools.limits import PooledLimits
from llm_from_scratch.engine.pools.sizes import with_windows
from llm_from_scratch.speculation import Draft, Guess
from llm_from_scratch.speculation.engine import accept
from llm_from_scratch.speculation.scheduler import DraftingScheduler

END = 0


def predict(text):
    return hash(text) % 23


class Device:
    def __init__(self, limits):
        self.limits, self.states, self.slots, self.newest = limits, {}, {}, {}

    def run(self, chunks):
        """Every write comes before any read of keys, and after every read of a state."""
        texts = []
        for chunk in chunks:
            request = chunk.request
            known = request.token_ids + [self.newest.get(request)] * (chunk.token_ids == [-1])
            text = tuple(known[: chunk.start + 1] + chunk.token_ids[1:])
            texts.append(text)
            if unscored := request.unscored:
                assert chunk.start <= unscored.start
                request.prompt_logprobs += [{}] * (min(chunk.end, unscored.stop) - unscored.start)
            if self.limits.state_slots and chunk.start:
                assert self.states[request.states[chunk.start]] == text[: chunk.start]
        for chunk, text in zip(chunks, texts, strict=True):
            self.write(chunk, text, [other for other in chunks if other is not chunk])
        outputs = []
        for chunk, text in zip(chunks, texts, strict=True):
            seen = range(max(0, chunk.start + 1 - self.limits.window), chunk.end)
            for position in seen if self.limits.window else ():
                assert self.slots[self.slot(chunk.request, position)] == text[: position + 1]
            outputs.append([predict(text[: chunk.end - n]) for n in range(chunk.samples)][::-1])
            if chunk.samples:
                self.newest[chunk.request] = outputs[-1][-1]
        return outputs

    def write(self, chunk, text, others):
        read = {other.request.states.get(other.start) for other in others}
        for end in range(chunk.start + 1, chunk.end + 1):
            if (slot := chunk.request.states.get(end)) is not None:
                assert slot not in read
                self.states[slot] = text[:end]
            if self.limits.window:
                self.slots[self.slot(chunk.request, end - 1)] = text[:end]

    def slot(self, request, position):
        index, within = divmod(position, self.limits.block_size)
        assert index >= request.window_start
        return request.window_blocks[index - request.window_start], within


def some_limits(rng):
    size, window = rng.randint(1, 5), rng.choice([0, 1, 2, 6, 13])
    sizes = rng.randint(60, 200) // size, rng.randint(1, 5), rng.randint(1, 30)
    limits = Limits(size, *sizes, enable_prefix_caching=rng.random() < 0.8)
    slots = rng.choice([0 if window else 2, 2, 4, 9, 40])
    limits = PooledLimits(**vars(limits), state_slots=slots)
    blocks = limits.blocks_for(window - 1) + rng.choice([2, 3, 8, 40])
    return with_windows(limits, window, blocks, all_windowed=rng.random() < 0.5)


def with_guesses(scheduler, chunks, rng):
    drafts = [Draft(chunk.request) for chunk in chunks]
    for draft in drafts:
        while rng.random() < 0.8 and scheduler.reserve(draft):
            draft.guesses.append(Guess(predict(tuple(draft.token_ids)) + (rng.random() < 0.2)))
        draft.verified = rng.randint(len(draft.guesses) // 2, len(draft.guesses))
    return list(map(scheduler.extend, chunks, drafts))


@settings(max_examples=200)
@given(seed=st.integers(0, 2**32), mode=st.sampled_from(["plain", "overlap", "guesses"]))
@patch.object(windows, "LEEWAY", 3)
def test_every_request_ends_having_read_only_its_own_past_and_nothing_leaks(seed, mode):
    rng = random.Random(seed)
    limits = some_limits(rng)
    scheduler, device, requests, pending = DraftingScheduler(limits), Device(limits), [], []
    for _ in range(5000):
        if len(requests) < 10 and rng.random() < 0.15:
            earlier = rng.choice(requests).token_ids if requests else []
            prompt = earlier[: rng.randint(0, 35)] + rng.choices([1, 2], k=rng.randint(1, 8))
            ends = len(prompt) + rng.randint(1, 12), frozenset([END])
            params = SamplingParams(prompt_logprobs=rng.choice([None, None, None, 0]))
            for _ in range(min(rng.choice([1, 1, 1, 3]), 10 - len(requests))):  # as with n=3
                requests.append(Generation(list(prompt), *ends, params, None))
                scheduler.add(requests[-1])
        if rng.random() < 0.005:
            scheduler.forget_prefixes()
        if requests and rng.random() < 0.02:
            scheduler.finish(rng.choice(requests), "abort")
        chunks = scheduler.schedule()
        if mode == "guesses" and all(c.end - c.start == c.samples for c in chunks):
            chunks = with_guesses(scheduler, chunks, rng)
        pending += [(chunks, device.run(chunks))] if chunks else []
        while len(pending) > (mode == "overlap" and bool(chunks)):
            for chunk, tokens in zip(*pending.pop(0), strict=True):
                if not chunk.request.finish_reason:
                    scheduler.commit(chunk, *accept(chunk.token_ids[1:], tokens))
        if len(requests) == 10 and all(request.finish_reason for request in requests):
            break
    assert all(request.finish_reason for request in requests)
    for request in requests:
        ids, start = request.token_ids, request.prompt_len
        assert ids[start:] == [predict(tuple(ids[:end])) for end in range(start, len(ids))]
        assert request.finish_reason == "abort" or not request.unscored
    for pool in scheduler.pool, *scheduler.side_pools:
        assert not any(pool.holders)
        assert pool.num_free == len(pool.holders)
