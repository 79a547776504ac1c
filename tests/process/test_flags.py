"""Defaults, presets, the ways in which flags are typed, and one clear line for each mistake."""

import cenra_sac

from helpers import complete


def test_an_error_is_one_line():
    done = complete(cenra_sac.__file__, "--seed", "one")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1) and "--seed" in done.stderr
