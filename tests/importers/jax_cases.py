"""Programs with XLA's answers. JAX starts threads, so tests keep it out, and run this in a process of its own.

Given a folder and the names of some groups, it writes each group's cases there as a pickle.
"""

import pickle
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.extend.backend import get_backend
from jax.sharding import PartitionSpec

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
random = np.random.default_rng(0)
f16, bf16, f32 = np.float16, jnp.bfloat16, np.float32
AWKWARD = np.array([np.nan, -np.inf, -1e30, -300.7, -1.5, -0.0, 0.0, 0.5, 127.9, 200, 256, 2**31, 2**32, 1e30, np.inf])


def normal(*shape, dtype=f32):
    return random.standard_normal(shape).astype(dtype)


def whole(low, high, *shape, dtype=np.int32):
    return random.integers(low, high, shape).astype(dtype)


def traced(function, *arguments):
    jitted = jax.jit(function, keep_unused=True)
    return jitted.lower(*arguments).as_text(), arguments, [np.asarray(r) for r in jax.tree.leaves(jitted(*arguments))]


def module_text(results, body, *arguments):
    """A `@main` with the arguments `%0`, `%1` and so on, for what JAX itself does not write."""
    types = [f"tensor<{''.join(f'{n}x' for n in each.shape)}{element_of(each.dtype)}>" for each in arguments]
    declared = ", ".join(f"%{number}: {type_}" for number, type_ in enumerate(types))
    return f"func.func @main({declared}) -> ({results}) {{\n{body} : {results}\n}}"


def written(results, body, *arguments):
    text = module_text(results, body, *arguments)
    executable = get_backend().compile_and_load(text, jax.devices()[:1])
    return text, arguments, [np.asarray(r) for r in executable.execute([jnp.asarray(each) for each in arguments])]


def element_of(dtype):
    return "i1" if dtype.kind == "b" else dtype.name.replace("float", "f").replace("int", "i")


def networks():
    def mlp(x, first, second):
        hidden = jax.nn.relu(x @ first)
        return jax.nn.softmax(hidden @ second) * hidden.sum(), hidden

    def cnn(image, weights):
        features = lax.conv_general_dilated(image, weights, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        pooled = lax.reduce_window(features, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return jax.nn.gelu(pooled) + np.arange(3 * 3 * 4, dtype=f32).reshape(3, 3, 4)

    @jax.shard_map(
        mesh=jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,)),
        in_specs=(PartitionSpec(None, "d"), PartitionSpec("d", None)),
        out_specs=(PartitionSpec(),),
    )
    def sharded(x, weights):
        return (jax.nn.relu(lax.psum(x @ weights, "d")),)

    yield "mlp", traced(mlp, normal(5, 12), normal(12, 20), normal(20, 7))
    yield "cnn", traced(cnn, normal(2, 12, 12, 3), normal(3, 3, 3, 4))
    yield "sharded", traced(sharded, normal(8, 64), normal(64, 16))


def unsigned():
    def arithmetic(a, b):
        return a // b, a % b, a < b, jnp.maximum(a, b), a >> 1, a.astype(f32), a.astype(np.int64), a.max(), a.argmin()

    def products(a, b, mask):
        wide = partial(lax.dot, preferred_element_type=np.int32)
        return wide(a, b), wide(a, b.astype(np.int8)), wide(mask, b), lax.dot(a, b, preferred_element_type=f32)

    def convolutions(image, dense, depthwise):
        options = {"dimension_numbers": ("NWC", "WIO", "NWC"), "preferred_element_type": np.int32}
        convolve = partial(lax.conv_general_dilated, image, window_strides=(1,), padding="SAME", **options)
        return convolve(dense), convolve(depthwise, feature_group_count=2)

    pixels = partial(whole, 100, 256, dtype=np.uint8)
    for dtype in (np.uint8, np.uint64):
        top = np.iinfo(dtype).max
        yield dtype.__name__, traced(arithmetic, np.array([top, 3, top - 9, 7], dtype), np.array([2, top, 0, 7], dtype))
    yield "products", traced(products, pixels(3, 4), pixels(4, 2), normal(3, 4) > 0)
    yield "convolutions", traced(convolutions, pixels(1, 5, 2), pixels(3, 2, 4), pixels(3, 1, 2))
    yield "constants", traced(lambda x: (x, x + np.arange(140, 250, dtype=np.uint8), np.uint32(2**32 - 1)), pixels(110))


def conversions():
    targets = [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64, bool]
    for dtype in (f32, f16, bf16):
        with np.errstate(over="ignore"):
            yield dtype.__name__, traced(lambda x: [x.astype(target) for target in targets], AWKWARD.astype(dtype))
    yield "of constants", traced(lambda x: x + jnp.full(2, 300.0).astype(np.int8), np.zeros(2, np.int8))
    yield "long iota", traced(lambda x: x + lax.iota(bf16, 40_000), np.zeros(40_000, bf16))
    mask, table = normal(300) > 0, normal(300, dtype=bf16)
    yield "tables", traced(lambda x: jnp.where(mask, x, table), normal(300, dtype=bf16))


def narrow_floats():
    def totals(a):
        return a @ a.T, lax.reduce(a, a.dtype.type(0), lax.add, [1]), jnp.cumsum(a, 1)[:, -1], a.mean()

    for dtype in (f16, bf16):
        yield dtype.__name__, traced(totals, np.ones((2, 4096), dtype))
    narrow_result = partial(lax.dot, preferred_element_type=f16)
    yield "narrow result", traced(narrow_result, f32([[1e6, 2e6]]), f32([[1e-6], [1e-6]]))


def special_values():
    def extremes(x):
        pooled = lax.reduce_window(x[None, :, :, None], -np.inf, lax.max, (1, 1, 2, 1), (1, 1, 2, 1), "VALID")
        return x.max(1), x.min(1), x.argmax(1), x.argmin(1), jnp.maximum(x, 0), jnp.clip(x, -1, 1), pooled

    def integers(a, b):
        shifts = lax.shift_left(a, b), lax.shift_right_logical(a, b), lax.shift_right_arithmetic(a, b)
        return lax.div(a, b), lax.rem(a, b), *shifts, lax.div(a, np.int32(0)), lax.shift_left(a, np.int32(40))

    def near_zero(x):
        return [f(x) for f in (jnp.expm1, jnp.log1p, jnp.tanh, jnp.sinh, jnp.arcsinh, jnp.arctanh, jnp.arcsin, lax.erf)]

    yield "extremes", traced(extremes, f32([[1, np.nan, 3, np.nan], [2, 2, -np.inf, 0]]))
    yield "integers", traced(integers, np.int32([7, -(2**31), -7, -7, 5]), np.int32([0, -1, 32, 2, 100]))
    yield "near zero", traced(near_zero, f32([1e-10, -1e-9, 1e-8, -1e-7, 1e-4]))
    body = "%sum = stablehlo.add %0, %1 : tensor<3xi1>\nreturn %sum"
    yield "booleans", written("tensor<3xi1>", body, np.array([True, True, False]), np.array([True, False, False]))


def indexing():
    def reads(x, i):
        sliced = lax.dynamic_slice(x, (i[0], i[1]), (2, 2)), lax.dynamic_update_slice(x, x[:2, :2], (i[2], i[0]))
        return x[i], x.at[i].get(mode="fill", fill_value=7), *sliced

    def writes(x, i, rows):
        return x.at[i].add(rows), x.at[i[:2]].set(rows[:2]), x.at[i, 1].max(rows[:, 0]), x.at[i].mul(rows, mode="clip")

    far = np.int32([10**9, 1, -(10**9), 1, -1])
    yield "reads", traced(reads, normal(4, 3), far)
    yield "huge", traced(lambda x, i: lax.dynamic_slice(x, [i], [2]), normal(5), np.uint64(2**64 - 1))
    yield "writes", traced(writes, normal(4, 3), far, normal(5, 3))
    yield "batched", traced(jax.vmap(lambda x, i: x.at[i].add(x[i])), normal(3, 6), whole(-8, 8, 3, 4))
    yield "histogram", traced(partial(jnp.bincount, length=200), whole(0, 256, 500, dtype=np.uint8))
    body = """%y = "stablehlo.gather"(%0, %1) {slice_sizes = array<i64: 1, 1>, dimension_numbers = #stablehlo.gather<
        collapsed_slice_dims = [1], operand_batching_dims = [0], start_indices_batching_dims = [1],
        start_index_map = [1], index_vector_dim = 0>} : (tensor<2x5xf32>, tensor<1x2x3x4xi32>) -> tensor<2x3x4xf32>
        return %y"""
    yield "vector first", written("tensor<2x3x4xf32>", body, normal(2, 5), whole(0, 5, 1, 2, 3, 4))


def ordering():
    ties = whole(0, 4, 3, 13)
    shuffled = random.permutation(AWKWARD).astype(f32)
    yield "sort", traced(lambda x: (jnp.sort(x), jnp.argsort(x), jnp.argsort(x, descending=True)), shuffled)
    yield "two keys", traced(lambda *x: lax.sort(x, 1, num_keys=2), ties, ties[::-1].astype(np.uint8), normal(3, 13))
    yield "top k", traced(lambda x, y: (lax.top_k(x, 5), lax.top_k(y, 3)), ties, shuffled)
    yield "approximate", traced(lambda x: lax.approx_min_k(x, 2, reduction_dimension=0), normal(9, 2))
    body = """%y:2 = stablehlo.custom_call @mhlo.topk(%0) {mhlo.attributes = {k = 2 : i64, largest = true},
        mhlo.version = 1 : i64} : (tensor<7xf32>) -> (tensor<2xf32>, tensor<2xi32>)
        return %y#0, %y#1"""
    yield "custom call", written("tensor<2xf32>, tensor<2xi32>", body, normal(7))


def windows():
    def scans(x):
        return jnp.cumsum(x, 1), lax.cummax(x, 1, reverse=True), lax.cumlogsumexp(x, 1), jnp.cumprod(x, 0)

    def pooling_gradient(window, padding, x):
        return jax.grad(lambda x: (lax.reduce_window(x, -np.inf, lax.max, window, (2, 2), padding) ** 2).sum())(x)

    yield "scans", traced(scans, normal(3, 70))
    for window, padding in (((2, 2), "VALID"), ((3, 3), "SAME")):
        yield padding, traced(partial(pooling_gradient, window, padding), whole(1, 4, 6, 7, dtype=f32))


def control_flow():
    def recurrent(weights, state, inputs):
        return lax.scan(lambda h, x: (jnp.tanh(weights @ h + x),) * 2, state, inputs, reverse=True)

    def collatz(n):
        steps = lambda n: 3 * n + 1, lambda n: n // 2
        return lax.while_loop(lambda s: s[0] > 1, lambda s: (lax.cond(s[0] % 2, *steps, s[0]), s[1] + 1), (n, 0))

    def branches(choices, x):
        return lax.map(lambda choice: lax.switch(choice, [jnp.exp, lambda x: x, jnp.negative], x), choices)

    def swaps(n, a, b):
        return [lax.fori_loop(2, stop, lambda i, s: (s[1], s[0] + i * s[1]), (a, b)) for stop in (n, 5, 0)]

    yield "scan", traced(recurrent, normal(4, 4), normal(4), normal(6, 4))
    yield "while", traced(collatz, np.uint32(27))
    yield "switch", traced(branches, np.int32([0, 1, 2, -1, 9]), normal(3))
    yield "fori", traced(swaps, np.int64(6), whole(0, 9, 3, dtype=np.int64), whole(0, 9, 3, dtype=np.int64))
    yield "barrier", traced(lambda x: lax.optimization_barrier((x * 2, x)), normal(3))
    yield "empty", traced(lambda x: (x[:0].sum(0) + x[0], x[:0].T @ x[:0], jnp.pad(x[:0], 1)), normal(2, 3))
    body = """%t = stablehlo.tuple %0, %1 : tuple<tensor<3xf32>, tensor<i1>>
        %x = stablehlo.get_tuple_element %t[0] : (tuple<tensor<3xf32>, tensor<i1>>) -> tensor<3xf32>
        %y = "stablehlo.if"(%1) ({ %n = stablehlo.negate %x : tensor<3xf32> stablehlo.return %n : tensor<3xf32> },
            { stablehlo.return %x : tensor<3xf32> }) : (tensor<i1>) -> tensor<3xf32>
        %both = stablehlo.tuple %y, %x : tuple<tensor<3xf32>, tensor<3xf32>>
        return %both"""
    x, flag = normal(3), np.array(True)
    yield "tuples", (module_text("tuple<tensor<3xf32>, tensor<3xf32>>", body, x, flag), [x, flag], [-x, x])


def other_producers():
    """Ops that come from TensorFlow or PyTorch/XLA."""
    x, features = normal(4, 3), [normal(3) ** 2 for _ in range(4)]
    options, image, each = "{epsilon = 0.01 : f32, feature_index = 1 : i64}", "tensor<4x3xf32>", "tensor<3xf32>"
    results = f"{image}, {each}, {each}"
    body = f"""%y = "stablehlo.batch_norm_inference"(%0, %1, %2, %3, %4) {options}
        : ({results}, {each}, {each}) -> {image}
        %t:3 = "stablehlo.batch_norm_training"(%0, %1, %2) {options} : ({results}) -> ({results})
        %g:3 = "stablehlo.batch_norm_grad"(%0, %1, %t#1, %t#2, %5) {options}
        : ({results}, {each}, {image}) -> ({results})
        return %y, %t#0, %t#1, %t#2, %g#0, %g#1, %g#2"""
    yield "batch norm", written(f"{image}, {results}, {results}", body, x, *features, normal(4, 3))
    body = """%y = stablehlo.convolution(%0, %1) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f],
        window = {reverse = [true]} {batch_group_count = 1 : i64, feature_group_count = 2 : i64}
        : (tensor<1x5x2xf32>, tensor<3x1x2xf32>) -> tensor<1x3x2xf32>
        return %y"""
    x, weights = normal(1, 5, 2), normal(3, 1, 2)
    wanted = sum(x[:, tap : tap + 3] * weights[2 - tap] for tap in range(3))
    yield "reversed filter", (module_text("tensor<1x3x2xf32>", body, x, weights), [x, weights], [wanted])
    body = """%zero = stablehlo.constant dense<0.0> : tensor<f16>
        %y = stablehlo.reduce(%0 init: %zero) across dimensions = [] : (tensor<3xf16>, tensor<f16>) -> tensor<3xf32>
        reducer(%a: tensor<f32>, %b: tensor<f32>) {
            %sum = stablehlo.add %a, %b : tensor<f32>
            stablehlo.return %sum : tensor<f32>
        }
        return %y"""
    x = normal(3, dtype=f16)
    yield "promotion", (module_text("tensor<3xf32>", body, x), [x], [x.astype(f32)])


def constant_sizes():
    def function(x):
        return jnp.concatenate([x, x]).reshape(-1, 2).mean(0) + jnp.arange(x.shape[0], dtype=f32).sum()

    exported = jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), f32))
    x = normal(3, 4)
    yield "exported", (jax.jit(exported.call).lower(x).as_text(), [x], [np.asarray(function(x))])


def random_numbers():
    def draws(seed):
        keys = jax.random.split(jax.random.key(seed), 3)
        uniform, dice = jax.random.uniform(keys[0], (5,), f32), jax.random.randint(keys[1], (9,), 1, 7)
        return uniform, dice, jax.random.normal(keys[2], (4,), f32), jax.random.permutation(keys[0], 10)

    yield "threefry", traced(draws, np.uint32(3))
    yield "rbg", traced(lambda seed: jax.random.bits(jax.random.key(seed, impl="rbg"), (3, 5), np.uint32), np.uint32(3))


def small_shape(rank, most=5):
    return tuple(whole(1, most + 1, rank).tolist())


def some_axes(rank, count):
    return tuple(sorted(random.permutation(rank)[:count].tolist()))


def random_indexing(draws=12):
    """Scatters and gathers with any layout of windows, and with indices that are often out of range."""
    for number in range(draws):
        shape = small_shape(random.integers(1, 4))
        inserted = some_axes(len(shape), random.integers(len(shape) + 1))
        indexed = tuple(random.permutation(len(shape))[: random.integers(1, len(shape) + 1)].tolist())
        sizes = [1 if axis in inserted else int(random.integers(1, size + 1)) for axis, size in enumerate(shape)]
        rows = small_shape(random.integers(3), 3)
        window_axes = some_axes(len(rows) + len(shape) - len(inserted), len(shape) - len(inserted))

        def function(x, i, window_axes=window_axes, inserted=inserted, indexed=indexed, sizes=sizes):
            gathered = lax.gather(x, i, lax.GatherDimensionNumbers(window_axes, inserted, indexed), sizes, mode="clip")
            return gathered, lax.scatter_add(
                x, i, gathered, lax.ScatterDimensionNumbers(window_axes, inserted, indexed)
            )

        arguments = whole(0, 99, 2, *shape), whole(-1, 3, 2, *rows, len(indexed))
        yield (
            number,
            traced(jax.vmap(function), *arguments)
            if number % 2
            else traced(function, *next(zip(*arguments, strict=True))),
        )


def random_windows(draws=9):
    """Pooling, its gradient, and convolutions with groups and dilations."""
    for number in range(draws):
        shape, window, strides, dilations = small_shape(2, 4), small_shape(2, 3), small_shape(2, 3), small_shape(4, 2)
        x, padding = (
            whole(0, 4, shape[0] + 4, shape[1] + 4, dtype=f32),
            [tuple(whole(0, n, 2).tolist()) for n in window],
        )
        pool = partial(lax.reduce_window, window_dimensions=window, window_strides=strides, padding=padding)
        groups = {str(random.choice(["feature_group_count", "batch_group_count"])): int(random.choice([1, 2, 4]))}
        layouts = [("NCHW", "OIHW", "NCHW"), ("NHWC", "HWIO", "NHWC"), ("CHNW", "WIOH", "HWCN")][number % 3]
        sizes = {"N": 4, "C": 4, "H": 7, "W": 6}
        image = whole(-3, 4, *(sizes[axis] for axis in layouts[0]), dtype=f32)
        sizes = {"O": 4 * (1 + number % 2), "I": 4 // groups.get("feature_group_count", 1), "H": 2, "W": 3}
        weights = whole(-3, 4, *(sizes[axis] for axis in layouts[1]), dtype=f32)
        convolve = partial(
            lax.conv_general_dilated,
            window_strides=strides,
            padding=[(low - 1, high) for low, high in padding],
            lhs_dilation=dilations[:2],
            rhs_dilation=dilations[2:],
            dimension_numbers=layouts,
            **groups,
        )

        def function(x, image, weights, pool=pool, convolve=convolve, dilations=dilations):
            gradient = jax.grad(lambda x: (pool(x, -np.inf, lax.max) ** 2).sum())(x)
            sums = pool(x, 0.0, lax.add, base_dilation=dilations[:2], window_dilation=dilations[2:])
            return gradient, sums, convolve(image, weights)

        yield number, traced(function, x, image, weights)


def random_lengths(draws=6):
    """Sorts and scans of any length."""
    for number in range(draws):
        x = whole(0, 50, int(2 ** random.uniform(0, 12)), 2)
        yield number, traced(lambda x: (jnp.argsort(x, 0), jnp.cumsum(x, 0), lax.cummin(x, 0, reverse=True)), x)


if __name__ == "__main__":
    for group in sys.argv[2:]:
        random = np.random.default_rng(0)
        (Path(sys.argv[1]) / f"{group}.pickle").write_bytes(pickle.dumps(dict(globals()[group]())))
