"""What every engine that takes turns has in common. It imports no PyTorch."""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing

from llm_from_scratch.bench.system import peak_resident_bytes
from llm_from_scratch.bench.workload import Stopwatch, Timing, Turn

Tokens = Generator[int, None, None]


class BasePlayer(ABC):
    watch: Stopwatch

    @abstractmethod
    def tokens(self, prompt: list[int], count: int) -> Tokens:
        """Continue what was kept with a prompt, and then with `count` greedy tokens."""

    def keep(self, count: int) -> None:
        """Forget all but the first `count` tokens of the last context."""
        if count:
            raise ValueError(f"{type(self).__module__} keeps no context between turns.")

    def play(self, turn: Turn) -> Timing:
        if turn.seed is not None:
            self.watch.random.seed(turn.seed)
        self.keep(turn.kept)
        return self.watch.time_once(self.tokens, turn.prompt, turn.steps)

    def sustain(self, turn: Turn, seconds: float) -> float:
        """The rate of a turn that is repeated for that long. It stops at the next token."""
        self.watch.random.seed(turn.seed)
        tokens, spent = 0, 0.0
        while spent < seconds:
            self.keep(turn.kept)
            prompt, last = self.watch.prompt(turn.prompt), time.perf_counter()
            with closing(self.tokens(prompt, 1 + turn.steps)) as stream:
                for step, _ in enumerate(stream):
                    now = time.perf_counter()
                    if step or not turn.steps:  # decode's rate leaves out its prompt
                        tokens += 1 if step else turn.prompt
                        spent += now - last
                    last = now
                    if spent >= seconds:
                        break
        return tokens / spent

    def peaks(self) -> tuple[int, int | None]:
        """The most memory that it has held, on the host and on a GPU."""
        return peak_resident_bytes(), None
