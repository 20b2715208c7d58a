"""Programs as people write them: each must load, load again from its `code`, and compute the right answer."""

import numpy as np
import pytest

import mlir_rl
from mlir_rl import Program
from mlir_rl.ir.screening import Generated
from tests.support import assert_close

PRELUDE = """!v = tensor<4xf32>
!m = tensor<4x4xf32>
!d = tensor<?xf32>
func.func private @printMemrefF32(memref<*xf32>)
func.func private @double(%x: !d) -> !d {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : !d
  %e = tensor.empty(%n) : !d
  %y = linalg.add ins(%x, %x : !d, !d) outs(%e : !d) -> !d
  return %y : !d
}
func.func @main(%v: !v, %m: !m) -> RESULT {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c4 = arith.constant 4 : index
  %zero = arith.constant 0.0 : f32
  %ev = tensor.empty() : !v
  %em = tensor.empty() : !m
  %any = tensor.cast %v : !v to !d
  %first = tensor.extract %v[%c0] : !v
  %positive = arith.cmpf ogt, %first, %zero : f32
BODY
  return %r : RESULT
}"""
V = np.array([1, -2, 3, 0.5], np.float32)
M = np.arange(16, dtype=np.float32).reshape(4, 4) ** 2 % 7

CONSTANT_SIZES = {
    "call": ("!d", "%r = call @double(%any) : (!d) -> !d", 2 * V),
    "slice": (
        "!d",
        """%n = arith.addi %c1, %c2 : index
        %s = tensor.extract_slice %any[%c1] [%n] [1] : !d to !d
        %r = call @double(%s) : (!d) -> !d""",
        2 * V[1:],
    ),
    "pad-and-concat": (
        "!d",
        """%p = tensor.pad %any low[%c1] high[%c2] { ^bb0(%i: index): tensor.yield %zero : f32 } : !d to !d
        %j = tensor.concat dim(0) %p, %any : (!d, !d) -> !d
        %r = call @double(%j) : (!d) -> !d""",
        2 * np.r_[0, V, 0, 0, V],
    ),
    "reshapes": (
        "!d",
        """%x = tensor.expand_shape %any [[0, 1]] output_shape [%c2, 2] : !d into tensor<?x2xf32>
        %e = tensor.empty(%c2) : tensor<2x?xf32>
        %t = linalg.transpose ins(%x : tensor<?x2xf32>) outs(%e : tensor<2x?xf32>) permutation = [1, 0]
        %f = tensor.collapse_shape %t [[0, 1]] : tensor<2x?xf32> into !d
        %r = call @double(%f) : (!d) -> !d""",
        2 * V[[0, 2, 1, 3]],
    ),
    "reshape-and-arith": (
        "tensor<?x?xf32>",
        """%shape = tensor.from_elements %c1, %c4 : tensor<2xindex>
        %x = tensor.reshape %any(%shape) : (!d, tensor<2xindex>) -> tensor<?x?xf32>
        %r = arith.negf %x : tensor<?x?xf32>""",
        [-V],
    ),
    "unranked": (
        "!d",
        """%u = tensor.cast %v : !v to tensor<*xf32>
        %x = tensor.cast %u : tensor<*xf32> to !d
        %r = call @double(%x) : (!d) -> !d""",
        2 * V,
    ),
    "for": (
        "!d",
        """%r = scf.for %i = %c0 to %c4 step %c1 iter_args(%x = %any) -> !d {
          %y = func.call @double(%x) : (!d) -> !d
          scf.yield %y : !d
        }""",
        16 * V,
    ),
    "if": (
        "!d",
        """%x = scf.if %positive -> !d {
          %y = func.call @double(%any) : (!d) -> !d
          scf.yield %y : !d
        } else { scf.yield %any : !d }
        %r = call @double(%x) : (!d) -> !d""",
        4 * V,
    ),
    "while": (
        "!d",
        """%r, %n = scf.while (%x = %any, %i = %c0) : (!d, index) -> (!d, index) {
          %more = arith.cmpi slt, %i, %c2 : index
          scf.condition(%more) %x, %i : !d, index
        } do { ^bb0(%x: !d, %i: index):
          %y = linalg.add ins(%x, %x : !d, !d) outs(%x : !d) -> !d
          %next = arith.addi %i, %c1 : index
          scf.yield %y, %next : !d, index
        }""",
        4 * V,
    ),
    "tiles": (
        "!v",
        """%r = scf.for %i = %c0 to %c4 step %c2 iter_args(%x = %v) -> !v {
          %n = affine.min affine_map<(i) -> (2, 4 - i)>(%i)
          %s = tensor.extract_slice %x[%i] [%n] [1] : !v to !d
          %y = func.call @double(%s) : (!d) -> !d
          %z = tensor.insert_slice %y into %x[%i] [%n] [1] : !d into !v
          scf.yield %z : !v
        }""",
        2 * V,
    ),
    "alloc": (
        "memref<?xf32>",
        """%r = memref.alloc(%c4) : memref<?xf32>
        linalg.fill ins(%zero : f32) outs(%r : memref<?xf32>)
        %part = memref.subview %r[%c1] [%c2] [1] : memref<?xf32> to memref<?xf32, strided<[1], offset: ?>>
        linalg.fill ins(%first : f32) outs(%part : memref<?xf32, strided<[1], offset: ?>>)""",
        [0, 1, 1, 0],
    ),
    "pack": (
        "tensor<?x?xf32>",
        """%e = tensor.empty(%c2, %c2) : tensor<?x?xf32>
        %r = linalg.pack %any inner_dims_pos = [0] inner_tiles = [%c2] into %e : !d -> tensor<?x?xf32>""",
        V.reshape(2, 2),
    ),
}
OLDER_SPELLINGS = {
    "pack-unpack": (
        "!v",
        """%e = tensor.empty() : tensor<2x2xf32>
        %p = tensor.pack %v inner_dims_pos = [0] inner_tiles = [2] into %e : !v -> tensor<2x2xf32>
        %r = tensor.unpack %p inner_dims_pos = [0] inner_tiles = [2] into %ev : tensor<2x2xf32> -> !v""",
        V,
    ),
    "transpose-a": ("!m", "%r = linalg.matmul_transpose_a ins(%m, %m : !m, !m) outs(%m : !m) -> !m", M + M.T @ M),
    "batch-transpose-b": (
        "tensor<1x4x4xf32>",
        """%x = tensor.expand_shape %m [[0, 1], [2]] : !m into tensor<1x4x4xf32>
        %r = linalg.batch_matmul_transpose_b {note} ins(%x, %x : tensor<1x4x4xf32>, tensor<1x4x4xf32>)
            outs(%x : tensor<1x4x4xf32>) -> tensor<1x4x4xf32>""",
        [M + M @ M.T],
    ),
    "elemwise": (
        "!v",
        """%x = linalg.elemwise_binary {fun = #linalg.binary_fn<max_signed>} ins(%v, %zero : !v, f32)
            outs(%ev : !v) -> !v
        %r = linalg.elemwise_unary ins(%x : !v) outs(%ev : !v) -> !v""",
        np.exp(np.maximum(V, 0)),
    ),
    "buffers": (
        "!v",
        """%x = linalg.negf ins(%v : !v) outs(%ev : !v) -> !v
        %b = bufferization.to_memref %x : memref<4xf32>
        %r = bufferization.to_tensor %b restrict writable : memref<4xf32>""",
        -V,
    ),
    "map": (
        "!v",
        """%r = linalg.map ins(%v, %v : !v, !v) outs(%ev : !v) (%a: f32, %b: f32) {
          %p = arith.mulf %a, %b : f32
          linalg.yield %p : f32
        }""",
        V * V,
    ),
    "splat": (
        "!v",
        """%x = vector.splat %first : vector<4xf32>
        %r = vector.transfer_write %x, %ev[%c0] : vector<4xf32>, !v""",
        [1, 1, 1, 1],
    ),
}
OTHERS = {
    "forall": (
        "!v",
        """%r = scf.forall (%i) = (0) to (4) step (2) shared_outs(%o = %ev) -> !v {
          %s = tensor.extract_slice %v[%i] [2] [1] : !v to tensor<2xf32>
          %y = linalg.negf ins(%s : tensor<2xf32>) outs(%s : tensor<2xf32>) -> tensor<2xf32>
          scf.forall.in_parallel { tensor.parallel_insert_slice %y into %o[%i] [2] [1] : tensor<2xf32> into !v }
        }""",
        -V,
    ),
    "parallel": (
        "f32",
        """%r = scf.parallel (%i) = (%c0) to (%c4) step (%c1) init (%zero) -> f32 {
          %x = tensor.extract %v[%i] : !v
          scf.reduce(%x : f32) { ^bb0(%a: f32, %b: f32):
            %s = arith.addf %a, %b : f32
            scf.reduce.return %s : f32
          }
        }""",
        V.sum(),
    ),
    "affine": (
        "memref<4xf32>",
        """%r = memref.alloc() : memref<4xf32>
        affine.for %i = 0 to 4 {
          %x = tensor.extract %v[%i] : !v
          affine.store %x, %r[3 - %i] : memref<4xf32>
        }""",
        V[::-1],
    ),
    "branches": (
        "!v",
        """cf.cond_br %positive, ^negate, ^end(%v : !v)
        ^negate:
        %x = linalg.negf ins(%v : !v) outs(%ev : !v) -> !v
        cf.br ^end(%x : !v)
        ^end(%r: !v):""",
        -V,
    ),
    "no-terms": (
        "!m",
        """%a = tensor.extract_slice %m[0, 0] [4, 0] [1, 1] : !m to tensor<4x0xf32>
        %b = tensor.empty() : tensor<0x4xf32>
        %r = linalg.matmul ins(%a, %b : tensor<4x0xf32>, tensor<0x4xf32>) outs(%m : !m) -> !m""",
        M,
    ),
    "materialize": (
        "!v",
        """%x = linalg.negf ins(%v : !v) outs(%v : !v) -> !v
        %r = bufferization.materialize_in_destination %x in %v : (!v, !v) -> !v""",
        -V,
    ),
    "gather": (
        "tensor<2x4xf32>",
        """%at = arith.constant dense<[[3], [1]]> : tensor<2x1xi32>
        %r = tensor.gather %m[%at] gather_dims([1]) : (!m, tensor<2x1xi32>) -> tensor<2x4xf32>""",
        M.T[[3, 1]],
    ),
    "scatter": (
        "!m",
        """%at = arith.constant dense<[[2]]> : tensor<1x1xindex>
        %row = tensor.expand_shape %v [[0, 1, 2]] output_shape [1, 1, 4] : !v into tensor<1x1x4xf32>
        %r = tensor.scatter %row into %m[%at] scatter_dims([0]) unique
            : (tensor<1x1x4xf32>, !m, tensor<1x1xindex>) -> !m""",
        np.stack([M[0], M[1], V, M[3]]),
    ),
    "only-printed": (
        "!v",
        """%r = linalg.negf ins(%v : !v) outs(%ev : !v) -> !v
        %z = complex.create %first, %first : complex<f32>
        %norm = complex.abs %z : complex<f32>
        vector.print %norm : f32""",
        -V,
    ),
    "index-within-range-by-its-digits": (
        "!v",
        """%r = linalg.generic {iterator_types = ["parallel"], indexing_maps = [
            affine_map<(i) -> (i + 1 - 2 * (i mod 2))>, affine_map<(i) -> (i)>]} ins(%v : !v) outs(%ev : !v) {
          ^bb0(%x: f32, %o: f32): linalg.yield %x : f32
        } -> !v""",
        V[[1, 0, 3, 2]],
    ),
    "bad-index-in-a-branch-not-taken": (
        "f32",
        """%r = scf.if %positive -> f32 { scf.yield %first : f32 } else {
          %x = tensor.extract %v[%c4] : !v
          scf.yield %x : f32
        }""",
        V[0],
    ),
}
CASES = CONSTANT_SIZES | OLDER_SPELLINGS | OTHERS


def text_of(result, body):
    return PRELUDE.replace("RESULT", result).replace("BODY", body)


@pytest.mark.parametrize("name", CASES)
def test_an_ordinary_program_loads_and_is_right(name):
    result, body, answer = CASES[name]
    program = Program.from_text(text_of(result, body), "main")
    again = Program.from_text(Generated(program.code))
    assert (again.hash, again.code) == (program.hash, program.code)
    assert_close(mlir_rl.compile(program)(V, M), answer)


def test_a_loop_that_grows_a_tensor_is_refused():
    body = """%r = scf.for %i = %c0 to %c4 step %c1 iter_args(%x = %any) -> !d {
      %longer = tensor.concat dim(0) %x, %x : (!d, !d) -> !d
      %y = func.call @double(%longer) : (!d) -> !d
      scf.yield %y : !d
    }"""
    with pytest.raises(mlir_rl.MlirRLError, match=r"program:\d+:\d+"):
        Program.from_text(text_of("!d", body), "main")


def test_sizes_that_contradict_each_other_are_refused():
    result, body, _ = CONSTANT_SIZES["pack"]
    with pytest.raises(mlir_rl.MlirRLError, match="tile size"):
        Program.from_text(text_of(result, body.replace("[%c2]", "[%c4]")), "main")


def test_a_driver_gives_its_sizes_to_the_kernel_and_returns_what_it_prints():
    program = Program.from_text("""
    func.func private @printMemrefF32(memref<*xf32>)
    func.func @square(%x: memref<?xf32>) {
      linalg.square ins(%x : memref<?xf32>) outs(%x : memref<?xf32>)
      return
    }
    func.func @main() {
      %n = arith.constant 2 : index
      %three = arith.constant 3.0 : f32
      %x = memref.alloc(%n) : memref<?xf32>
      linalg.fill ins(%three : f32) outs(%x : memref<?xf32>)
      %shown = memref.cast %x : memref<?xf32> to memref<*xf32>
      call @printMemrefF32(%shown) : (memref<*xf32>) -> ()
      call @square(%x) : (memref<?xf32>) -> ()
      call @printMemrefF32(%shown) : (memref<*xf32>) -> ()
      memref.dealloc %x : memref<?xf32>
      return
    }
    module attributes {transform.with_named_sequence} {
      transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) { transform.yield }
    }""")
    assert Program.from_text(program.code).hash == program.hash
    np.testing.assert_array_equal(mlir_rl.compile(program)(), [[3, 3], [9, 9]])
