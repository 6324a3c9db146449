"""Python runs this at the start of each process that a test starts; see `support/processes.py`.

Keras imports many libraries only because they are installed, which takes longer than most of these
programs do. So this hides the modules that `HIDDEN_MODULES` names, as if they were not installed.
"""

import gc
import os
from importlib.machinery import PathFinder

_hidden, _find = os.environ.get("HIDDEN_MODULES", "").split(), PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest, **more: (
    None if name in _hidden else _find(name, *rest, **more)
)
gc.set_threshold(200_000)  # imports make many objects, and no garbage
