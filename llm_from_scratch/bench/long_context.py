"""Both phases on top of a long context, which takes minutes to fill and so is filled seldom."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from llm_from_scratch.bench.rounds import CUTS, Match, Rates, contenders
from llm_from_scratch.bench.workload import Turn

logger = logging.getLogger("llm_from_scratch")

FILL_TOKENS = 512  # in one turn: what both engines compute at a time anyway


def time_long_context(
    match: Match,
    length: int,
    prefill: Rates,
    teams: Sequence[Collection[str]] = (),
    out: Collection[str] = (),
) -> dict[str, Rates]:
    """The rates, keyed by measure, given those of a short `prefill`.

    The players in a team can load each other's KV cache, so only the fastest of them fills it.
    """
    logger.info("Filling a context of %s tokens", f"{length:,}")
    turns = [Turn(at, min(FILL_TOKENS, length - at), 0) for at in range(0, length, FILL_TOKENS)]
    resting = set(out)
    for team in teams:
        best = {name: max(prefill[name]) for name in team}
        resting |= best.keys() - contenders(best, CUTS[0])
    parts = [match.round(turns[0], resting)]
    fillers = {max(team, key=lambda name: parts[0].get(name, 0)): team for team in teams}
    resting |= {name for team in teams for name in team} - fillers.keys()
    parts += [match.round(turn, resting) for turn in turns[1:]]
    fill = {
        name: [length / sum(t.prompt / part[name] for t, part in zip(turns, parts, strict=True))]
        for name in match.players
        if name not in resting
    }

    with TemporaryDirectory() as scratch:
        file = Path(scratch, "cache")
        for filler, team in fillers.items():
            match.players[filler].call("save_cache", file)
            for name in set(team) - {filler}:
                match.players[name].call("load_cache", file)
    return {
        f"prefill of {length:,} tokens": fill,
        f"prefill after {length:,} tokens": match.prefill(length, out),
        f"decode after {length:,} tokens": match.decode(length, out),
    }
