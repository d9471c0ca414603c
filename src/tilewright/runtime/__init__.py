"""Runs compiled kernels: argument checks, native launchers and threads."""

import os
import sys

from tilewright.runtime.forks import forget_unfinished_imports, renew_property_locks

os.register_at_fork(after_in_child=forget_unfinished_imports)
if sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=renew_property_locks)
