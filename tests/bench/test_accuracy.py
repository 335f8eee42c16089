import math

import numpy as np
import pytest

from llm_from_scratch.bench.accuracy import divergence


def test_divergence_is_from_the_exact_distribution_and_a_mean_over_tokens():
    exact = np.log([[0.5, 0.5], [0.1, 0.9]], dtype=np.float32)
    logits = np.log([[0.25, 0.75], [0.1, 0.9]], dtype=np.float32) + 3
    first = 0.5 * math.log(0.5 / 0.25) + 0.5 * math.log(0.5 / 0.75)
    assert divergence(exact, logits) == pytest.approx(first / 2, abs=1e-6)
