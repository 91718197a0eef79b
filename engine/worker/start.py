"""Starts a worker, or the module named, from any Python: also a runtime's, which lacks redkiln. Run by its path."""

import runpy
import sys
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    # The folder that holds `engine`, `kernels` and `presets`: the checkout, or site-packages/redkiln.
    sys.modules["redkiln"] = package = ModuleType("redkiln")
    package.__path__ = [str(Path(__file__).parents[2])]
    runpy.run_module(sys.argv[1] if sys.argv[1:] else "redkiln.engine.worker", run_name="__main__")
