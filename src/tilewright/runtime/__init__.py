"""Runs compiled kernels: argument checks, native launchers and threads."""

import os
import sys

from tilewright.runtime.forks import renew_property_locks

if sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=renew_property_locks)
