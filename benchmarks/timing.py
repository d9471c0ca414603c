"""Times rivals in turns, so that a noisy machine treats them alike."""

import os
import statistics
import time

# Where set, these hold OpenBLAS to a slower kernel. They must go before NumPy is imported.
for _setting in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_setting, None)


def in_turns(rivals, *, rounds=7, turn_seconds=0.25, batch=1, pause=0.15):
    """Each rival's seconds per call: the median over the rounds of its median within a turn."""
    turns = [[_turn(rival, turn_seconds, batch, pause) for rival in rivals] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def _turn(rival, seconds, batch, pause):
    # OpenBLAS's threads spin for about a tenth of a second after a call, and would take cores from the next rival.
    time.sleep(pause)
    rival()
    times, deadline = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(batch):
            rival()
        times.append((time.perf_counter() - start) / batch)
    return statistics.median(times)
