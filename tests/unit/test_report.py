"""Reports from run folders whose numbers are known."""

from cenra_utils.report.summaries import compute_improvement, interquartile_mean
from cenra_utils.report.tables import Table

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st


@given(st.text())
def test_no_text_breaks_a_table(text):
    table = Table("title", [["a", "b"], [text, "1"]])
    assert table.markdown().splitlines()[-1].replace("\\\\", "").replace("\\|", "").count("|") == 3
    assert table.latex().replace("\\&", "").count("&") == 2


def test_the_iqm_is_over_runs_and_tasks():
    assert interquartile_mean(np.array([[0, 1, 2, 50], [3, 4, 5, 60], [6, 7, 8, 70]]))["iqm"] == 5.5


def sample_returns(kind, generator, run_count):
    """A run's offset is common to its tasks. In `failures` a seed misses each of two hard tasks a third of the time."""
    if kind == "failures":
        is_solved = generator.random((run_count, 5)) > [0, 0, 0, 0.3, 0.3]
        return is_solved * generator.beta(20, 1, (run_count, 5))
    offset = generator.normal(size=(run_count, 1)) if kind != "skewed" else generator.exponential(size=(run_count, 1))
    return offset if kind == "one task" else offset + generator.normal(range(5), 0.5, (run_count, 5))


KINDS = ["one task", "normal", "skewed", "failures"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("run_count", [2, 3, 9, 10, pytest.param(20, marks=pytest.mark.slow)])
def test_the_iqms_interval_has_its_coverage_or_is_left_out(kind, run_count):
    generator = np.random.default_rng(0)
    values = np.sort(sample_returns(kind, generator, 100_000), None)
    truth = values[len(values) // 4 : -len(values) // 4].mean()
    rows = [interquartile_mean(sample_returns(kind, generator, run_count)) for _ in range(400)]
    if run_count < 10:
        assert all(row["iqm_low"] is row["iqm_high"] is None for row in rows)
    else:  # 400 trials have a standard error of 0.011
        assert np.mean([row["iqm_low"] <= truth <= row["iqm_high"] for row in rows]) >= 0.93


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("run_count", "shift"), [(2, 0), (3, 0), (3, 2), (10, 0.3), (10, 3)])
def test_the_improvements_interval_has_its_coverage(kind, run_count, shift):
    generator = np.random.default_rng(0)
    truth = np.mean(sample_returns(kind, generator, 100_000) + shift > sample_returns(kind, generator, 100_000))
    truth = truth if shift else 0.5  # ties count half
    covered = []
    for _ in range(200):
        ours, theirs = (sample_returns(kind, generator, run_count) for _ in range(2))
        _, low, high = compute_improvement(ours + shift, theirs)
        covered.append(low <= truth <= high)
    assert np.mean(covered) >= 0.95
