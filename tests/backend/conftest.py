import pytest
import torch


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.fixture
def logged(caplog):
    return lambda: [each.getMessage() for each in caplog.get_records("call") if each.name == "mlir_rl.backend"]
