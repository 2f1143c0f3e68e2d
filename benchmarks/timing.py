"""Times retouch and a peer in turn, so that both meet the same machine."""

import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

# Run from a small parent: a child's peak memory starts at that of the process that forked it.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
if done.returncode > 1 or "Traceback" in done.stderr:
    sys.exit(done.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@dataclass
class Timing:
    ours: float
    peer: float

    @property
    def ratio(self):
        return self.peer / self.ours


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def median(function, runs=7):
    return statistics.median([seconds(function) for _ in range(runs + 1)][1:])


def race(ours, peer, rounds=3, runs=3):
    """Medians over alternating rounds, each of which starts with a call that is not timed."""
    times = [(median(ours, runs), median(peer, runs)) for _ in range(rounds)]
    return Timing(*(statistics.median(side) for side in zip(*times, strict=True)))


def process(*command):
    """The wall time and peak resident bytes of a whole process."""
    arguments = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    wall, peak = subprocess.check_output(arguments, text=True).split()
    return float(wall), int(peak)


def ms(time_taken):
    return f"{time_taken * 1e3:,.{0 if time_taken >= 0.1 else 1 if time_taken >= 0.002 else 2}f}"


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
