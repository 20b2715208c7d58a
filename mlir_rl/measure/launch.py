"""A script that runs one module of the package, without the package's `__init__`.

That imports gymnasium and registers the environments, which would be a third of a worker's start.
"""

import runpy
import sys
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    package = sys.modules["mlir_rl"] = ModuleType("mlir_rl")
    package.__path__ = [str(Path(__file__).parents[1])]
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
