"""Starts one of our modules from any Python: also a runtime's, which lacks redkiln."""

import runpy
import sys
from pathlib import Path
from types import ModuleType


def module_command(module: str, python: str = sys.executable) -> list[str]:
    # -P keeps this file's own folder off the import path.
    return [python, "-P", __file__, module]


if __name__ == "__main__":
    # The folder that holds `engine`, `kernels` and `presets`: the checkout, or site-packages/redkiln.
    sys.modules["redkiln"] = package = ModuleType("redkiln")
    package.__path__ = [str(Path(__file__).parents[2])]
    runpy.run_module(sys.argv[1], run_name="__main__")
