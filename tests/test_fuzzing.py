"""The fuzzer has a process of its own, because it limits memory and sets an alarm."""

import subprocess
import sys
from pathlib import Path

import pytest


def assert_no_failure(*arguments):
    command = [sys.executable, "-m", "tests.support.fuzzing", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr[-2000:]


@pytest.mark.slow
def test_damaged_results_and_predictions_are_named():
    """These seeds include a measure that is no object, an expert out of range, and a broken array header."""
    assert_no_failure("run-folders", "predictions", "--cases", 50)


@pytest.mark.parametrize(
    "cases", [pytest.param(20, marks=pytest.mark.slow), pytest.param(1000, marks=pytest.mark.exhaustive)]
)
def test_damaged_inputs_are_taken_or_get_a_clear_error(cases):
    assert_no_failure("--cases", cases)
