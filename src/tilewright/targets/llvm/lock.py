"""The lock around every call of llvmlite, importing it included.

Target machines are shared, and are not safe to use from two threads at once. A fork waits for the lock, since a child
could never take llvmlite's own if another of its parent's threads held that.
"""

import os
from threading import RLock

LOCK = RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
