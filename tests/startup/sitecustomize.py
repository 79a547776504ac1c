"""Read by each Python that a test starts, but for those of test_install.py.

A short run spends a quarter of its time collecting the objects of its imports, above all as it exits.
"""

import atexit
import gc
import sys

gc.disable()
atexit.register(gc.freeze)
sys.modules["triton"] = None  # only a GPU needs it, and it would list its uncollected objects as leaks
