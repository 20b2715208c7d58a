"""Refusing a program that is past a limit, before MLIR spends time, memory or stack on it."""

import re
from graphlib import CycleError, TopologicalSorter
from itertools import islice

import numpy as np
from mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.limits import Limits, how_to_raise

_DEFINITION = re.compile(r"^[ \t]*%[^\s=]+[ \t]*=", re.MULTILINE)
_ALIAS = re.compile(r"^([#!][\w$.]+)[ \t]*=(?![ \t]*loc\()(.*)", re.MULTILINE)
_ALIAS_USE = re.compile(r"[#!][\w$.]+")
_INDICES = re.compile(r"affine_map\s*<[^<>]*->([^<>]*)>")
_OPERATOR = re.compile(r"[-+*]|mod|div")
_ALIAS_ALLOWANCE = 1 << 20


def check_text(code: str, origin: str) -> None:
    """MLIR's parser and printer recurse, and a stack overflow would take the process down."""
    limits = Limits.in_force()
    if len(code) > limits.file_gib * 2**30:
        raise _past(origin, "it is larger", f"{limits.file_gib:g} GiB", "file_gib")
    if _bracket_depth(code) > limits.nesting:
        raise _past(origin, "brackets nest deeper", f"{limits.nesting:g}", "nesting")
    if code.count("%") > limits.ops and next(islice(_DEFINITION.finditer(code), int(limits.ops), None), None):
        raise _past(origin, "it has more ops", f"{limits.ops:,.0f}", "ops")
    for indices in set(_INDICES.findall(code)):
        if any(len(_OPERATOR.findall(index)) > limits.nesting for index in indices.split(",")):
            raise _past(origin, "an index has more operators", f"{limits.nesting:g}", "nesting")
    _check_aliases(code, origin, limits)


def check_inlined(sizes: dict[str, int], calls: dict[str, list[str]], entry: str, origin: str) -> None:
    """`sizes` are the ops of each function, and `calls` its callees. A few lines can stand for billions of ops."""
    totals: dict[str, int] = {}
    try:
        for name in TopologicalSorter(calls).static_order():
            totals[name] = sizes.get(name, 0) + sum(totals[callee] for callee in calls.get(name, ()))
    except CycleError as error:
        raise ProgramError(f"{origin}: the call to @{error.args[1][0]} is recursive") from None
    if totals[entry] > (most := Limits.in_force().ops):
        raise _past(origin, "with its calls inlined, it has more ops", f"{most:,.0f}", "ops")


def check_loops(generics: list[ir.Operation], origin: str) -> None:
    most = Limits.in_force().loops
    if any(len(op.attributes["iterator_types"]) > most for op in generics):
        raise _past(origin, "an op has more loops", f"{most:g}", "loops")


def _bracket_depth(code: str) -> int:
    others = bytes(set(range(256)) - set(b"([{<)]}>"))
    plain = code.encode().replace(b"->", b"").replace(b">=", b"").replace(b"<=", b"")
    brackets = np.frombuffer(plain.translate(None, others), np.uint8)
    return int(np.cumsum(np.where(np.isin(brackets, list(b"([{<")), 1, -1)).max(initial=0))


def _check_aliases(code: str, origin: str, limits: Limits) -> None:
    """An alias of aliases hides its depth, and can double in size on every line."""
    lengths: dict[str, int] = {}
    depths: dict[str, int] = {}
    for name, text in _ALIAS.findall(code):
        used = [each for each in _ALIAS_USE.findall(text) if each in lengths]
        lengths[name] = len(text) + sum(lengths[each] for each in used)
        depths[name] = 1 + max((depths[each] for each in used), default=0)
        if depths[name] > limits.nesting:
            raise _past(origin, "aliases nest deeper", f"{limits.nesting:g}", "nesting")
        if lengths[name] > len(code) + _ALIAS_ALLOWANCE:
            raise ProgramError(f"{origin}: the alias {name} stands for over 1 MiB more text than the whole program has")


def _past(origin: str, what: str, limit: str, name: str) -> ProgramError:
    return ProgramError(f"{origin}: {what} than the limit of {limit}; {how_to_raise(name)}")
