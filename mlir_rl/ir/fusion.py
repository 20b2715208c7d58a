"""Putting a producer's computation inside its consumer's."""

from dataclasses import replace
from functools import lru_cache

from mlir_rl.ir.compute import Compute
from mlir_rl.ir.expr import Access, Expr, rewrite, substitute_loops
from mlir_rl.ir.index import Index


def reads_of(consumer: Compute, producer: Compute) -> dict[Access, int]:
    """Each access to a result of `producer`, with that result's number."""
    numbers = {output.tensor: number for number, output in enumerate(producer.outputs)}
    return {access: numbers[access.tensor] for access in consumer.reads if access.tensor in numbers}


@lru_cache(maxsize=4096)
def inlined(consumer: Compute, producer: Compute) -> Compute:
    """With an elementwise producer evaluated wherever it is read."""
    values: dict[Expr, Expr] = {}
    for access, number in reads_of(consumer, producer).items():
        pairs = zip(producer.outputs[number].indices, access.indices, strict=True)
        loops = {written.loop: read for written, read in pairs if written.loop is not None}
        (values[access],) = substitute_loops([producer.results[number]], loops)
    return consumer.rewritten(lambda node: values.get(node, node))


@lru_cache(maxsize=4096)
def loop_map(consumer: Compute, producer: Compute, reshaped: bool) -> dict[int, Index] | None:
    """The consumer's loops in terms of the producer's, if their iterations correspond one to one.

    With `reshaped`, several of the consumer's loops may count through one dimension.
    """
    wanted = [loop for loop, extent in enumerate(consumer.extents) if extent > 1]
    maps = []
    for access, number in reads_of(consumer, producer).items():
        pairs = []
        for read, written, size in zip(
            access.indices, producer.outputs[number].indices, access.tensor.shape, strict=True
        ):
            if size == 1:
                continue
            if read.offset or read.digits or (len(read.terms) > 1 and not reshaped):
                return None
            inside = 1
            for loop, stride in sorted(read.strides.items(), key=lambda pair: pair[1]):
                if stride != inside:
                    return None
                pairs.append((loop, written.digit(stride, consumer.extents[loop], producer.extents)))
                inside *= consumer.extents[loop]
            if inside != size:
                return None
        maps.append(dict(pairs))
        if sorted(loop for loop, _ in pairs) != wanted or maps[-1] != maps[0]:
            return None
    return maps[0]


@lru_cache(maxsize=4096)
def with_epilogue(consumer: Compute, producer: Compute) -> Compute:
    """A reduction whose results go on through an elementwise consumer."""
    loops = loop_map(consumer, producer, True)
    assert loops is not None
    moved = consumer.substitute(loops, producer.loops)
    values: dict[Expr, Expr] = {access: producer.results[n] for access, n in reads_of(moved, producer).items()}
    return replace(producer, outputs=moved.outputs, results=rewrite(moved.results, lambda node: values.get(node, node)))
