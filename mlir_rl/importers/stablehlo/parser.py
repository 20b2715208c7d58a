"""A StableHLO module's functions, ops and op counts."""

from mlir_rl.errors import MlirRLError
from mlir_rl.files import AnyPath, read_text
from mlir_rl.importers.stablehlo.outline import Function, ask_jaxlib, count, expansions_of


class MLIRParser:
    """With `input_sensitive`, ops of one name and other input types count as distinct."""

    def __init__(
        self, mlir_string: str | None = None, mlir_path: AnyPath | None = None, input_sensitive: bool = False
    ) -> None:
        if (mlir_string is None) == (mlir_path is None):
            raise MlirRLError("MLIRParser takes either mlir_string or mlir_path")
        origin = "stablehlo" if mlir_path is None else str(mlir_path)
        self.mlir_string = (mlir_string or "") if mlir_path is None else read_text(mlir_path)
        self.input_sensitive = input_sensitive
        functions: dict[str, Function] = ask_jaxlib("outline", origin, self.mlir_string)
        self.main_function = functions["main"]
        self.private_functions = [function for name, function in functions.items() if name != "main"]
        self.call_graph = {name: list(function.callees) for name, function in functions.items()}
        self.operations = list(self.main_function.operations)
        self._expansions = expansions_of(functions, origin, input_sensitive)

    def op_counts(self, expand_calls: bool = False) -> dict[str, int]:
        """Of the main function. With `expand_calls`, each call counts as the ops of its callee."""
        return dict(count(self.operations, self._expansions if expand_calls else {}, self.input_sensitive))
