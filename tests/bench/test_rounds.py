import pytest

from llm_from_scratch import LLMError
from llm_from_scratch.bench import ours, rounds
from llm_from_scratch.bench.long_context import time_long_context
from llm_from_scratch.bench.report import compare_rounds, ratio_and_range
from llm_from_scratch.bench.workload import Timing, Turn, Workload

TOY = Workload(prompt_tokens=20, decode_tokens=4, repeats=2)


class Steady:
    """A player that takes a fixed time for each token, and writes its turns in a log."""

    def __init__(self, name, seconds, log):
        self.name, self.seconds, self.log = name, seconds, log

    def call(self, method, turn):
        self.log.append((self.name, turn if method == "play" else method))
        if method != "play":
            return None
        seconds = self.seconds.pop(0) if isinstance(self.seconds, list) else self.seconds
        return Timing(turn.prompt * seconds, turn.steps * seconds * 2)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(rounds, "PAUSE_SECONDS", 0)


def steady_match(rates, workload=TOY, settings=()):
    """Players with these prefill rates, or with a list of one for each turn. Decode's are half."""
    log = []
    players = {
        name: Steady(name, [1 / r for r in rate] if isinstance(rate, list) else 1 / rate, log)
        for name, rate in rates.items()
    }
    return rounds.Match(players, workload, settings), log


def test_players_alternate_and_the_probe_shares_their_rounds():
    match, log = steady_match({"a": 8, "b": 4})
    rates = match.decode(after=lambda: log.append(("|", None)))
    assert "".join(name for name, _ in log) == "ab" + "ba|ab|"  # the first round warms up
    assert rates == {"a": [4, 4], "b": [2, 2]}


def test_settings_drop_out_the_sooner_the_further_behind_they_are():
    unlucky = [100, 30, 100, 100, 100, 100]  # the best, though its first round was disturbed
    speeds = {"ours": 1, "slow": 80, "near": 90, "nearer": 97, "best": unlucky}
    match, log = steady_match(speeds, Workload(repeats=5), settings=list(speeds)[1:])
    rates = match.prefill()
    assert [len(each) for each in rates.values()] == [5, 1, 2, 3, 5]
    seeds = {name: [turn.seed for who, turn in log if who == name] for name in speeds}
    assert seeds["ours"] == seeds["best"] == sorted(set(seeds["ours"]))

    row = compare_rounds("prefill", "tokens/s", rates.pop("ours"), rates | {"lucky": [999]})
    assert (row.against, row.theirs) == ("best", pytest.approx(100))


def test_a_lucky_warm_up_does_not_put_a_better_setting_out():
    speeds = {"lucky": [200, 50, 50], "best": 100}
    match, _ = steady_match(speeds, settings=list(speeds))
    assert match.prefill()["best"] == pytest.approx([100, 100])


def test_a_long_context_is_filled_once_by_the_fastest_of_each_team():
    speeds = {"ours": 8, "a1": 2, "a2": 4, "b1": 1, "b2": 2}
    match, log = steady_match(speeds, settings=list(speeds)[1:])
    short = {"a1": [4], "a2": [3.9], "b1": [1], "b2": [2]}  # too close to call, for team a
    assert time_long_context(match, 1100, short, [["a1", "a2"], ["b1", "b2"]]) == {
        "prefill of 1,100 tokens": {"ours": [8], "a2": [4], "b2": [2]},
        "prefill after 1,100 tokens": {
            "ours": [8, 8],
            "a1": [2],
            "a2": [4, 4],
            "b1": [1],
            "b2": [2],
        },
        "decode after 1,100 tokens": {
            "ours": [4, 4],
            "a1": [1],
            "a2": [2, 2],
            "b1": [0.5],
            "b2": [1],
        },
    }

    def turns(player):
        return [t if isinstance(t, str) else (t.kept, t.prompt) for who, t in log if who == player]

    assert turns("a2")[:5] == [(0, 512), (512, 512), (1024, 76), "save_cache", (1100, 20)]
    assert turns("a1")[:3] == [(0, 512), "load_cache", (1100, 20)]
    assert turns("b1")[:2] == ["load_cache", (1100, 20)]


def test_a_ratio_is_the_median_of_the_rounds_against_the_faster_setting():
    rivals = {"slow": [1, 1, 100], "fast": [10, 5, 20]}
    row = compare_rounds("decode", "tokens/s", [12, 20, 30], rivals)
    assert (row.against, row.ours, row.theirs, row.ratio) == ("fast", 20, 10, 1.5)
    assert ratio_and_range(row) == "1.50x (1.20x to 4.00x)"


def test_this_engine_computes_only_the_new_tokens_of_a_turn(tiny, monkeypatch):
    player = ours.Player(tiny, TOY, {"backend": "reference"})
    completions, stream = [], player.llm.stream

    def watched(*request):
        for piece in stream(*request):
            yield piece
        completions.append(piece.completion)

    monkeypatch.setattr(player.llm, "stream", watched)
    with player.llm:
        for turn in (Turn(0, 64, 0), Turn(0, 64, 0), Turn(64, 20, 4), Turn(64, 20, 4)):
            player.play(turn)
        sizes = [(c.cached_tokens, len(c.prompt_token_ids)) for c in completions]
        assert sizes == [(0, 64), (0, 64), (64, 84), (64, 84)]
        player.llm.reset_prefix_cache()
        with pytest.raises(LLMError, match="dropped from the cache"):
            player.play(Turn(64, 20, 4))
