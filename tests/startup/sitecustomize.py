"""Python imports this at the start of each interpreter that a test starts, but for the sandbox's."""

import atexit
import gc
import sys

# Most of these import torch, do a little and end. The garbage collector would take a third of their time, in
# walking over what the imports made: again and again as they go, and once more at the end.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

# As without that extra. PEFT would import it for any adapter, and it brings torch's compiler.
# conftest.py undoes this, so quantised models are tested in the tests' own process.
sys.modules["bitsandbytes"] = None
