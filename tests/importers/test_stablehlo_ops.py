"""What imported StableHLO computes, against XLA on the same inputs."""

import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mlir_rl
from mlir_rl import MlirRLError
from tests.support import random_plan

QUICK = [
    "unsigned",
    "conversions",
    "narrow_floats",
    "special_values",
    "indexing",
    "ordering",
    "windows",
    "control_flow",
]
SLOW = ["other_producers", "constant_sizes", "random_numbers", "random_indexing", "random_windows", "random_lengths"]


def written_cases(tmp_path_factory, groups):
    folder = tmp_path_factory.mktemp("jax")
    subprocess.run([sys.executable, Path(__file__).with_name("jax_cases.py"), folder, *groups], check=True)
    return {group: pickle.loads((folder / f"{group}.pickle").read_bytes()) for group in groups}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return written_cases(tmp_path_factory, QUICK)


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return written_cases(tmp_path_factory, SLOW)


def assert_matches_xla(cases, scheduled=False):
    for name, (text, arguments, wanted) in cases.items():
        program = mlir_rl.from_stablehlo(text)
        results = mlir_rl.compile(program, random_plan(program, 0).schedule if scheduled else None)(*arguments)
        for number, (got, want) in enumerate(zip(results if len(wanted) > 1 else [results], wanted, strict=True)):
            message = f"result {number} of {name}"
            assert (got.shape, got.dtype) == (want.shape, want.dtype), message
            if want.dtype.kind in "biu":
                np.testing.assert_array_equal(got, want, message)
            else:
                # A sum errs by the size of its terms. The median stands for that, and lets no small result hide.
                tolerance = max(2e-5, 2 * float(ml_dtypes.finfo(want.dtype).eps))
                got, want = got.astype(np.float64), want.astype(np.float64)
                typical = np.median(np.abs(np.nan_to_num(want, posinf=0, neginf=0))) if want.size else 0
                np.testing.assert_allclose(got, want, tolerance, tolerance * typical, err_msg=message)


@pytest.mark.parametrize("group", QUICK)
def test_results_match_xla(quick, group):
    assert_matches_xla(quick[group])


@pytest.mark.slow
@pytest.mark.parametrize("group", SLOW)
def test_more_results_match_xla(slow, group):
    assert_matches_xla(slow[group])


@pytest.mark.slow
@pytest.mark.parametrize("group", QUICK)
def test_scheduled_results_match_xla(quick, group):
    assert_matches_xla(quick[group], scheduled=True)


def main_of(argument, result, body):
    return f"func.func @main(%x: {argument}) -> {result} {{\n{body}\nreturn %y : {result}\n}}"


def test_a_long_scan_takes_n_log_n_operations():
    body = """%zero = stablehlo.constant dense<0> : tensor<i32>
        %y = "stablehlo.reduce_window"(%x, %zero) ({
        ^bb0(%a: tensor<i32>, %b: tensor<i32>):
            %sum = stablehlo.add %a, %b : tensor<i32>
            stablehlo.return %sum : tensor<i32>
        }) {window_dimensions = array<i64: 100000>, padding = dense<[[99999, 0]]> : tensor<1x2xi64>}
        : (tensor<100000xi32>, tensor<i32>) -> tensor<100000xi32>"""
    program = mlir_rl.from_stablehlo(main_of("tensor<100000xi32>", "tensor<100000xi32>", body))
    x = np.random.default_rng(0).integers(-9, 9, 100_000, np.int32)
    assert program.flops < 40 * len(x)
    np.testing.assert_array_equal(mlir_rl.compile(program)(x), np.cumsum(x))


@pytest.mark.parametrize("literal", ["0x0502", "0x01000100000000000001"])
def test_booleans_in_hexadecimal_may_be_packed_or_not(literal):
    body = f"""%mask = stablehlo.constant dense<"{literal}"> : tensor<10xi1>
        %y = stablehlo.and %x, %mask : tensor<10xi1>
        stablehlo.custom_call @check.expect_eq(%y, %mask) {{has_side_effect = true}}
        : (tensor<10xi1>, tensor<10xi1>) -> ()"""
    program = mlir_rl.from_stablehlo(main_of("tensor<10xi1>", "tensor<10xi1>", body))
    assert np.flatnonzero(mlir_rl.compile(program)(np.ones(10, bool))).tolist() == [0, 2, 9]


def test_a_quantized_argument_is_its_stored_integers():
    quantized = "tensor<3x!quant.uniform<u8:f32, 0.5:128>>"
    body = f"""%size = stablehlo.abs %x : {quantized}
        %y = stablehlo.uniform_dequantize %size : ({quantized}) -> tensor<3xf32>"""
    program = mlir_rl.from_stablehlo(main_of(quantized, "tensor<3xf32>", body))
    assert mlir_rl.compile(program)(np.uint8([3, 128, 201])).tolist() == [62.5, 0, 36.5]


def test_an_unsigned_quantized_constant():
    quantized = "tensor<3x!quant.uniform<u8:f32, 0.5:128>>"
    body = f"""%w = "stablehlo.constant"() {{value = dense<[3, -128, -55]> : tensor<3xi8>}} : () -> {quantized}
        %real = stablehlo.uniform_dequantize %w : ({quantized}) -> tensor<3xf32>
        %sum = stablehlo.add %x, %real : tensor<3xf32>
        %y = stablehlo.uniform_quantize %sum : (tensor<3xf32>) -> {quantized}"""
    program = mlir_rl.from_stablehlo(main_of("tensor<3xf32>", quantized, body))
    assert mlir_rl.compile(program)(np.float32([-9, 1, 2])).tolist() == [0, 130, 205]


def through(element):
    return f"""%narrow = stablehlo.convert %x : (tensor<2x2xf32>) -> tensor<2x2x{element}>
        %y = stablehlo.convert %narrow : (tensor<2x2x{element}>) -> tensor<2x2xf32>"""


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (through("complex<f32>"), "stablehlo.convert works on complex<f32>"),
        (through("f8E4M3FN"), "stablehlo.convert works on f8E4M3FN"),
        (through("ui4"), "stablehlo.convert works on ui4"),
        ("%y = stablehlo.cholesky %x, lower = true : tensor<2x2xf32>", "stablehlo.cholesky cannot be lowered"),
        ("%y = stablehlo.custom_call @lapack_sgetrf(%x) : (tensor<2x2xf32>) -> tensor<2x2xf32>", ".*@lapack_sgetrf"),
        (
            """%id = stablehlo.partition_id : tensor<ui32>
            %all = stablehlo.broadcast %id, sizes = [2, 2] : (tensor<ui32>) -> tensor<2x2xui32>
            %y = stablehlo.convert %all : (tensor<2x2xui32>) -> tensor<2x2xf32>""",
            "stablehlo.partition_id cannot be lowered",
        ),
    ],
)
def test_what_stays_out_is_refused_by_its_own_name_and_place(body, cause):
    with pytest.raises(MlirRLError, match=f"stablehlo:2:[0-9]+: {cause}"):
        mlir_rl.from_stablehlo(main_of("tensor<2x2xf32>", "tensor<2x2xf32>", body))


def test_an_argument_of_unknown_size_is_refused():
    with pytest.raises(MlirRLError, match=r"stablehlo:1:1: @main has the dynamic shape tensor<\?xf32>"):
        mlir_rl.from_stablehlo(main_of("tensor<?xf32>", "tensor<?xf32>", "%y = stablehlo.abs %x : tensor<?xf32>"))
