"""Train each method twice: uninterrupted, and under SIGKILL at random moments. Used by test_resume.py.

A checkpoint follows every step, so many kills land in a write. Children are forked, to import only once.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
import torch._dynamo
from conftest import TINY_SETTINGS

import fourierdg as fdg
from fourierdg.training.checkpoints import CheckpointScheduler


class Counting(fdg.Part):
    """Keeps plain Python state, and samples from Python's generator."""

    def prepare(self):
        self.calls = 0

    def penalty(self, batch, output):
        self.calls += 1
        return 1e-3 * self.calls * random.random() * output.logits.square().mean()


def train_in_child(data, method, output_directory, kill_delay=None):
    """Whether the run finished before the kill, which comes `kill_delay` seconds after a new checkpoint."""

    def get_checkpoint_times():
        return [path.stat().st_mtime_ns for path in output_directory.glob("checkpoints/*.safetensors")]

    initial_times = get_checkpoint_times()
    child = os.fork()
    if not child:
        fdg.train(data, method, "c", out=output_directory, **TINY_SETTINGS | {"epochs": 3, "crop": 0.8, "jitter": 0.4})
        os._exit(0)
    while kill_delay is not None and not list(output_directory.glob("runs/*.json")):
        try:
            if get_checkpoint_times() != initial_times:
                time.sleep(kill_delay)
                os.kill(child, signal.SIGKILL)
                break
        except FileNotFoundError:
            break
        assert not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT), "the run failed"
        time.sleep(0.002)
    return os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    data, root, *methods = sys.argv[1:]
    torch.set_num_threads(1)
    fdg.leave_one_out(data, ["erm"], budget=0, out=Path(root, "warm"), **TINY_SETTINGS)  # imports, and fills the caches
    rng = random.Random(0)
    for method in methods:
        CheckpointScheduler.is_due = lambda _: False
        assert train_in_child(data, method, Path(root, method, "uninterrupted"))
        CheckpointScheduler.is_due = lambda _: True
        output_directory = Path(root, method, "killed")
        kill_count = 0
        torn_write_count = 0
        while not train_in_child(data, method, output_directory, rng.uniform(0, 0.08) if kill_count < 5 else None):
            kill_count += 1
            torn_write_count += any(output_directory.glob("checkpoints/.*.part"))
        print(method, kill_count, torn_write_count, flush=True)
