"""Kills a rank in the middle of expert parallelism, on any device."""

import itertools
import re
import signal
import time

from tests import harness
from tests.families import configs


def check_a_kill_inside_the_all_to_all(program, folder):
    """A rank is stopped until its partner waits for it in a layer of experts, and is then killed."""
    job = configs.make_job(folder, "mixtral", num_hidden_layers=12)
    command = [*program, job, "parallel.expert=2", "train.steps=1000000", "optimizer.lr=0", "failure.max_restarts=0"]
    with harness.workers(command, 2) as (survivor, victim):
        harness.wait_for_step(folder / "out", 2)
        for attempt in itertools.count():
            assert attempt < 50
            time.sleep(0.003 * attempt)
            victim.send_signal(signal.SIGSTOP)
            time.sleep(0.5)
            if "all-to-all" in harness.sluice("status", folder / "out").stdout:
                break
            victim.send_signal(signal.SIGCONT)
        victim.kill()
        start = time.monotonic()
        code, error = harness.finish(survivor)
        print(f"named after {time.monotonic() - start:.1f} s")
    assert code == 1, error
    assert re.search(r"sluice: rank 1 .* died", error), error
