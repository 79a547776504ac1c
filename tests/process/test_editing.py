"""What a researcher does with a script: edit a copy, log something, debug it, call it from Python."""

import os
import threading
from pathlib import Path

import cenra_sac

from helpers import (
    argv,
    assert_same_run,
    complete,
    make_args,
    result,
    train,
)


def test_with_no_workers_nothing_is_forked_and_pdb_stops_in_an_environment(monkeypatch):
    Path("stops.py").write_text(
        "import gymnasium as gym, toys\n"
        "class Stops(toys.Point):\n"
        "    def step(self, action):\n"
        "        breakpoint()\n"
        "gym.register('Stops-v0', Stops, kwargs={'side': 0.25})\n"
    )
    Path("keys").write_text("p self.side * 4\nq\n")
    with Path("keys").open() as keys:
        done = complete(cenra_sac.__file__, *argv(cenra_sac, env_id="stops:Stops-v0", num_workers=0), stdin=keys)
    assert "(Pdb) 1.0" in done.stdout
    monkeypatch.delattr(os, "fork")
    train(cenra_sac, num_workers=0, run_dir="unforked")


def test_train_returns_the_result_twice_in_one_process_and_in_a_thread():
    done = complete(cenra_sac.__file__, *argv(cenra_sac, run_dir="typed", preset="paper"))
    assert done.returncode == 0, done.stderr
    results = [cenra_sac.train(make_args(cenra_sac, run_dir="one", preset="paper"))]
    args = make_args(cenra_sac, run_dir="two", preset="paper", num_workers=2)
    thread = threading.Thread(target=lambda: results.append(cenra_sac.train(args)))
    thread.start()
    thread.join()
    for name, returned in zip(("one", "two"), results, strict=True):
        assert_same_run(name, "typed")
        assert returned == result(name) | {"run_dir": name}
    age = Path("one/result.json").stat().st_mtime - Path("typed/result.json").stat().st_mtime
    assert results[0]["wall_seconds"] < age + 0.1, "the time is the run's, not the process's"
