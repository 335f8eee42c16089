"""Engines that stay loaded and take turns.

A shared machine's speed can halve from one minute to the next. Two engines that are timed seconds
apart see much the same machine, so their ratio holds when their rates do not.
"""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import count
from statistics import median

from llm_from_scratch.bench.isolate import Resident
from llm_from_scratch.bench.workload import SHORT_PROMPT, Turn, Workload

logger = logging.getLogger("llm_from_scratch")

OURS = "this engine"  # its name among the players
PAUSE_SECONDS = 0.25  # idle threads spin before they sleep: for 0.2 s in LLVM's OpenMP
WARM_UP_STEPS = 8
# The share of the leader's rate that a setting needs to go on, after each of the first rounds.
CUTS = (0.85, 0.95, 1.0)

Rates = dict[str, list[float]]  # for each player, tokens a second in each round that it played


def contenders(rates: Mapping[str, float], cut: float) -> list[str]:
    """Those that have at least that share of the highest rate."""
    return [name for name, rate in rates.items() if rate >= cut * max(rates.values())]


class Match:
    """`settings` names the players that are one peer, of which only the fastest counts."""

    def __init__(
        self, players: Mapping[str, Resident], workload: Workload, settings: Collection[str] = ()
    ) -> None:
        self.players, self.workload, self.settings = players, workload, settings
        self.order, self.seeds = list(players), count()

    def round(self, turn: Turn, out: Collection[str] = ()) -> dict[str, float]:
        """The rate of all but those that sit out. Whoever went last goes first next time."""
        turn, rates = replace(turn, seed=next(self.seeds)), {}
        for name in self.order:
            if name not in out:
                time.sleep(PAUSE_SECONDS)
                rates[name] = turn.rate(self.players[name].call("play", turn))
        self.order.reverse()
        return rates

    def rounds(
        self, turn: Turn, out: Collection[str] = (), after: Callable[[], None] = lambda: None
    ) -> Rates:
        """The rates of a turn, after a round to warm up. Settings that fall behind drop out."""
        best = self.round(replace(turn, steps=min(turn.steps, WARM_UP_STEPS)), out)
        rates: Rates = {name: [] for name in self.players if name in best}
        for played in range(self.workload.repeats):
            for name, rate in self.round(turn, out).items():
                rates[name].append(rate)
                best[name] = max(best[name], rate)
            after()
            if played < len(CUTS):
                # One disturbed turn, or one lucky one, must not put the best setting out.
                left, cut = set(self.settings) - set(out), CUTS[played]
                at_best = contenders({name: best[name] for name in left}, cut)
                as_a_rule = contenders({name: median(rates[name]) for name in left}, cut)
                out = {*out, *left.difference(at_best, as_a_rule)}
        return rates

    def prefill(self, kept: int = 0, out: Collection[str] = ()) -> Rates:
        logger.info("Timing prefill")
        return self.rounds(Turn(kept, self.workload.prompt_tokens, 0), out)

    def decode(
        self, kept: int = 0, out: Collection[str] = (), after: Callable[[], None] = lambda: None
    ) -> Rates:
        logger.info("Timing decode")
        return self.rounds(Turn(kept, SHORT_PROMPT, self.workload.decode_tokens), out, after)
