"""The package's timing in turns, for the scripts here. Import this first."""

import os
import statistics

# Where set, these hold OpenBLAS to a slower kernel. They must go before NumPy is imported.
for _setting in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_setting, None)

from tilewright.profiling import timing  # noqa: E402


def in_rounds(calls, *, rounds=7, slice_seconds=0.25, batch=1, pause=True):
    """Each call's seconds: the median of its turns' medians. `pause` lets OpenBLAS's threads fall asleep after each."""
    rivals = [timing.Rival("", call, lingers=pause) for call in calls]
    return list(map(statistics.median, timing.in_rounds(rivals, rounds, slice_seconds, batch)))
