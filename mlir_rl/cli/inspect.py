"""Show a program's ops, their loops and accesses, and op counts; or this machine's speed and noise."""

import argparse
from typing import Any

from mlir_rl.cli import machine
from mlir_rl.cli.output import add_program_arguments, print_json, print_table
from mlir_rl.errors import MlirRLError
from mlir_rl.ir.bindings import fresh_context, parse
from mlir_rl.ir.expr import Access
from mlir_rl.ir.metrics import count_number_of_operations
from mlir_rl.ir.operation import Operation
from mlir_rl.ir.program import Program
from mlir_rl.registry import DEFAULT_ID, presets
from mlir_rl.schedule.state import State


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser, optional=True)
    parser.add_argument("--machine", action="store_true", help="the CPU, its peak rates and its timing noise instead")


def execute(options: argparse.Namespace) -> None:
    if options.machine == (options.file is not None):
        raise MlirRLError("inspect takes either a file or --machine")
    if options.machine:
        machine.describe(options.json)
        return
    program = Program.from_file(options.file, options.entry)
    state = State.start(program)
    with fresh_context():
        counts = dict(sorted(count_number_of_operations(parse(program.code, program.origin)).items()))
    operations = [_described(operation, state) for operation in program.operations.values()]
    buffers = {kind: [str(buffer) for buffer in each] for kind, each in vars(program.signature).items()}
    if options.json:
        facts = {"name": program.name, "hash": program.hash, "family": program.family, "flops": program.flops}
        print_json({**facts, **buffers, "operations": operations, "op_counts": counts})
        return
    print(f"{program.origin}: {program.family}, {program.flops:,} arithmetic operations")
    for kind, listed in buffers.items():
        if listed:
            print(f"{kind}: {', '.join(listed)}")
    for operation in operations:
        _print_operation(operation)
    print()
    print_table(("op", "count"), counts.items())


def _described(operation: Operation, state: State) -> dict[str, Any]:
    def accesses(listed: tuple[Access, ...]) -> list[dict[str, Any]]:
        return [{"access": str(access), "matrix": access.matrix(len(operation.loops))} for access in listed]

    obstacle, limit = operation.obstacle, presets()[DEFAULT_ID]["max_loops"]
    if not obstacle and operation.tag not in state.nests:
        obstacle = "nothing uses its result"
    elif not obstacle and len(operation.loops) > limit:
        obstacle = f"it has {len(operation.loops)} loops, and {DEFAULT_ID} shows an agent at most {limit}"
    return {
        "tag": operation.tag,
        "name": operation.operation_name,
        "family": operation.family,
        "loops": [{"extent": loop.extent, "kind": loop.kind} for loop in operation.loops],
        "loads": accesses(operation.loads),
        "stores": accesses(operation.stores),
        "arithmetic": dict(operation.op_count),
        "producers": list(operation.producers),
        "consumers": list(operation.consumers),
        "unscheduled_because": obstacle,
    }


def _print_operation(operation: dict[str, Any]) -> None:
    print(f"\n{operation['tag']}: {operation['name']} ({operation['family']})")
    lines = {
        "loops": [f"d{number}={loop['extent']} {loop['kind']}" for number, loop in enumerate(operation["loops"])],
        "loads": [each["access"] for each in operation["loads"]],
        "stores": [each["access"] for each in operation["stores"]],
        "arithmetic": [f"{count} of {kind}" for kind, count in operation["arithmetic"].items() if count],
        "producers": operation["producers"],
        "consumers": operation["consumers"],
        "not scheduled": list(filter(None, [operation["unscheduled_because"]])),
    }
    for title, items in lines.items():
        if items:
            print(f"  {title}: {', '.join(items)}")
