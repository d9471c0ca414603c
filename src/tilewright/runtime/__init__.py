"""Runs compiled kernels: argument checks, native launchers and threads."""

import os
import sys

from tilewright.runtime.forks import forget_unfinished_imports, renew_property_locks
from tilewright.targets.llvm import lock  # noqa: F401  (A fork must wait for it even during the first compile.)

os.register_at_fork(after_in_child=forget_unfinished_imports)
if sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=renew_property_locks)
