"""Running an importer in a process of its own: each brings a copy of MLIR that clashes with ours, and may crash."""

import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from mlir_rl.errors import MlirRLError, ProgramError

_PACKAGES = {"torch-import": ("torch_mlir",), "stablehlo": ("jax", "jaxlib")}
_COMMAND = (sys.executable, "-P", "-m", "mlir_rl.importers.isolation")
_REQUEST, _ANSWER = "request.pickle", "answer.pickle"


def require_extra(extra: str) -> None:
    for package in _PACKAGES[extra]:
        if importlib.util.find_spec(package) is None:
            raise MlirRLError(f'this needs {package}; in a clone of mlir-rl, run: pip install ".[{extra}]"')


def call_isolated(function: str, origin: str, *arguments: object) -> Any:
    """Call `module:function` with `origin` and `arguments`. However it fails, that is a `ProgramError` here."""
    with tempfile.TemporaryDirectory(prefix="mlir-rl-") as name:
        folder = Path(name)
        (folder / _REQUEST).write_bytes(pickle.dumps((function, origin, arguments)))
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "TMPDIR": name}
        finished = subprocess.run(
            [*_COMMAND, name], input="", capture_output=True, text=True, errors="replace", env=os.environ | paths
        )
        if code := finished.returncode:
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            words = "".join(finished.stderr.strip().splitlines()[-1:])[:300]
            raise ProgramError(f"{origin}: the importer died ({cause}) {words}".strip())
        with (folder / _ANSWER).open("rb") as file:
            answer = pickle.load(file)
    if isinstance(answer, MlirRLError):
        raise answer
    return answer


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).strip().splitlines()[:2])[:400]}"


def _serve(folder: Path) -> None:
    function, origin, arguments = pickle.loads((folder / _REQUEST).read_bytes())
    module, _, name = function.partition(":")
    try:
        answer = getattr(import_module(module), name)(origin, *arguments)
    except MlirRLError as error:
        answer = error
    except Exception as error:
        answer = ProgramError(f"{origin}: importing it failed: {summary_of(error)}")
    with (folder / _ANSWER).open("wb") as file:
        pickle.dump(answer, file, pickle.HIGHEST_PROTOCOL)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
