"""StableHLO: importing it, and HESPAS's interface for parsing and splitting it."""

from mlir_rl.importers.stablehlo.module import MLIRModule
from mlir_rl.importers.stablehlo.parser import MLIRParser
from mlir_rl.importers.stablehlo.policies import individual_split, linear_split
from mlir_rl.importers.stablehlo.splitting import parse_and_split_mlir

__all__ = ["MLIRModule", "MLIRParser", "individual_split", "linear_split", "parse_and_split_mlir"]
