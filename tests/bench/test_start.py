import sys

import pytest

from llm_from_scratch import LLMError
from llm_from_scratch.bench.start import time_start


def test_only_stdout_stops_the_clock_of_the_first_token():
    code = "import os, time; os.write(2, b'-'); time.sleep(0.2); os.write(1, b'a'); time.sleep(0.3)"
    start = time_start([sys.executable, "-c", code], {})
    assert 0.2 < start.first_token < start.exit - 0.1


def test_a_start_that_fails_is_not_timed():
    with pytest.raises(LLMError, match="No such model"):
        time_start(
            [sys.executable, "-c", "import os; exit(os.getenv('WHY'))"], {"WHY": "No such model"}
        )
