import subprocess
import sys

import mlir_rl


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()


def test_importing_loads_neither_torch_nor_mlir():
    assert not {"torch", "mlir"} & set(modules_after("import mlir_rl"))


def test_an_episode_never_imports_torch(matmul_file):
    code = f"import gymnasium\nenv = gymnasium.make('mlir_rl:MlirRL-v1', files=[{str(matmul_file)!r}])\nenv.reset()"
    modules = modules_after(f"{code}\nenv.unwrapped.apply('vectorize(d1=16)')\nenv.unwrapped.apply('stop')")
    assert "mlir" in modules
    assert not {"torch", "ml_dtypes"} & set(modules)


def test_every_public_name_resolves():
    assert all(callable(getattr(mlir_rl, name)) for name in mlir_rl.__all__)
