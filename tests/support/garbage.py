"""Keeps Python's garbage collector from walking the libraries that the tests import.

Trainers call `gc.collect` in every run. With torch and transformers imported that takes half a second, which is most of
a tiny run.
"""

import gc
import sys

_frozen_modules = 0


def freeze_imports():
    """Exempts all that is alive from later collections, if many modules are new. Call it between tests or jobs."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 100:
        _frozen_modules = len(sys.modules)
        gc.collect()
        gc.freeze()
