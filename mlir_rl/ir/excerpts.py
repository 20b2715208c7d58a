"""Writing some of a program's computations as a program of their own."""

from collections.abc import Callable, Collection, Sequence
from itertools import count
from typing import NamedTuple

from mlir_rl.ir.bindings import COLD, FUSED
from mlir_rl.ir.compute import Compute, Loop
from mlir_rl.ir.expr import Access, Apply, Carried, Constant, Expr, Position, Tensor, accesses_in, postorder
from mlir_rl.ir.index import Index, loop_index, weighted_sum
from mlir_rl.ir.screening import Generated


class Excerpt(NamedTuple):
    text: str
    """Equal for computations that differ only in the names of their tensors."""
    tags: list[str]
    """The op that stands for each computation. It has the same loops and operands."""


class _Operand(NamedTuple):
    name: str
    tensor: Tensor
    indices: tuple[Index, ...]

    @property
    def type(self) -> str:
        return f"tensor<{self.tensor.type_text}>"


def excerpt(computes: Sequence[Compute], constants: Collection[Tensor], cold: bool) -> Excerpt:
    """Producers come first, and an output that another of `computes` reads must be plain."""
    writer = _Writer(constants)
    tags = [writer.write(compute) for compute in computes]
    results = [each for tensor, each in writer.made.items() if tensor not in writer.read]
    types = ", ".join(each.type for each in results)
    attributes = f"attributes {{{COLD}}} " * (cold and writer.has_weights)
    head = f"func.func @main({', '.join(writer.arguments)}) -> ({types}) {attributes}{{"
    lines = [head, *writer.lines, f"return {', '.join(each.name for each in results)} : {types}", "}"]
    return Excerpt(Generated("\n".join(lines)), tags)


class _Writer:
    def __init__(self, constants: Collection[Tensor]) -> None:
        self.lines, self.arguments, self.read = list[str](), list[str](), set[Tensor]()
        self.made: dict[Tensor, _Operand] = {}
        self._given: dict[Tensor, str] = {}
        self._constants, self.has_weights = constants, False
        self._names, self._ops = (f"%v{number}" for number in count()), 0

    def write(self, compute: Compute) -> str:
        """A reduction takes three ops, for its start, its updates and its epilogue, which are marked as one."""
        parallel = tuple(Loop(1, False) if each.reduction else each for each in compute.loops)
        carried = list[_Operand]()
        if compute.updates:
            sums = [self._empty(parallel, compute.outputs[0], each.type) for each in compute.carried]
            starts = self._generic(parallel, compute.starts, sums, carried, fused=True)
            fixed = {loop: Index() for loop, each in enumerate(compute.loops) if each.reduction}
            starts = [each._replace(indices=tuple(i.substitute(fixed) for i in each.indices)) for each in starts]
            carried = self._generic(compute.loops, compute.updates, starts, carried, fused=True)
        outputs = [self._empty(parallel, each, each.type) for each in compute.outputs]
        results = self._generic(parallel, compute.results, outputs, carried, fused=False)
        self.made.update(zip((each.tensor for each in compute.outputs), results, strict=True))
        return f"operation_{self._ops - 1}"

    def _empty(self, loops: Sequence[Loop], output: Access, element: str) -> _Operand:
        """With a dimension for each loop, in the order of the output's memory."""
        strides = {loop: stride for stride, loop in output.byte_strides}
        order = sorted(range(len(loops)), key=lambda loop: (loop in strides, -strides.get(loop, 0)))
        return self._allocated(tuple(loops[loop].extent for loop in order), element, tuple(map(loop_index, order)))

    def _allocated(self, shape: tuple[int, ...], element: str, indices: tuple[Index, ...]) -> _Operand:
        operand = _Operand(next(self._names), Tensor("", shape, element), indices)
        self.lines.append(f"{operand.name} = tensor.empty() : {operand.type}")
        return operand

    def _input(self, access: Access, loops: Sequence[Loop]) -> _Operand:
        is_constant = access.tensor in self._constants
        access = access if access.tensor in self.made else _merged(access)
        tensor, indices = access.tensor, access.indices
        if made := self.made.get(tensor):
            self.read.add(tensor)
            long = tuple(index for index, size in zip(indices, tensor.shape, strict=True) if size > 1)
            name, tensor, indices = made.name, made.tensor, (Index(),) * (len(made.indices) - len(long)) + long
        elif not (name := self._given.get(tensor, "")):
            name = self._given[tensor] = next(self._names)
            if is_constant:
                self.has_weights = True
                self.lines.append(f"{name} = bufferization.alloc_tensor() : tensor<{tensor.type_text}>")
            else:
                self.arguments.append(f"{name}: tensor<{tensor.type_text}>")
        # linalg takes a loop that is an index by itself to cover its whole dimension.
        shifts = (
            0 if index.loop is None else size - loops[index.loop].extent
            for index, size in zip(indices, tensor.shape, strict=True)
        )
        return _Operand(
            name,
            tensor,
            tuple(index._replace(offset=index.offset + shift) for index, shift in zip(indices, shifts, strict=True)),
        )

    def _generic(
        self, loops: Sequence[Loop], roots: Sequence[Expr], outputs: list[_Operand], sums: list[_Operand], fused: bool
    ) -> list[_Operand]:
        """`Carried` values are read from `sums`, or without those from the outputs."""
        accesses = accesses_in(postorder(roots))
        inputs = [*(self._input(access, loops) for access in accesses), *sums]
        spanned = {index.loop for each in (*inputs, *outputs) for index in each.indices}
        if others := [loop for loop in range(len(loops)) if loop not in spanned]:  # only its shape is used
            inputs.append(self._allocated(tuple(loops[n].extent for n in others), "i8", tuple(map(loop_index, others))))
        operands, dims = [*inputs, *outputs], ", ".join(f"d{loop}" for loop in range(len(loops)))
        maps = ", ".join(f"affine_map<({dims}) -> ({', '.join(map(str, each.indices))})>" for each in operands)
        kinds = ", ".join(f'"{each.kind}"' for each in loops)
        results = [each._replace(name=next(self._names)) for each in outputs]
        elements = [next(self._names) for _ in operands]
        head = f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
        head += f" ins({_typed(inputs)})" * bool(inputs) + f" outs({_typed(outputs)})" + f" attrs = {{{FUSED}}}" * fused
        arguments = ", ".join(f"{name}: {each.tensor.element}" for name, each in zip(elements, operands, strict=True))
        self.lines += [f"{', '.join(each.name for each in results)} = {head} {{", f"^bb0({arguments}):"]
        first = len(accesses) if sums else len(inputs)
        values = self._body(roots, dict(zip(accesses, elements, strict=False)), lambda slot: elements[first + slot])
        self.lines.append(f"linalg.yield {', '.join(values)} : {', '.join(each.type for each in roots)}")
        self.lines.append(f"}} -> ({', '.join(each.type for each in results)})")
        self._ops += 1
        return results

    def _body(self, roots: Sequence[Expr], values: dict[Expr, str], carried: Callable[[int], str]) -> list[str]:
        for node in postorder(roots):
            match node:
                case Carried(slot):
                    values[node] = carried(slot)
                case Constant(attribute):
                    values[node] = self._op(f"arith.constant {attribute}")
                case Position(index):
                    values[node] = self._index(index)
                case Apply(name, operands, type_, attributes):
                    named = ", ".join(f"{key} = {value}" for key, value in attributes)
                    names, types = (
                        ", ".join(values[each] for each in operands),
                        ", ".join(each.type for each in operands),
                    )
                    values[node] = self._op(f'"{name}"({names}) {{{named}}} : ({types}) -> {type_}')
        return [values[root] for root in roots]

    def _index(self, index: Index) -> str:
        def combined(op: str, value: str, number: int) -> str:
            return self._op(f"arith.{op} {value}, {self._op(f'arith.constant {number} : index')} : index")

        if index.loop is not None:
            return self._op(f"linalg.index {index.loop} : index")
        total = self._op(f"arith.constant {index.offset} : index")
        for term, coefficient in index.terms:
            if isinstance(term, int):
                value = self._index(loop_index(term))
            else:
                value = combined("divui", self._index(term.inner), term.divisor)
                value = combined("remui", value, term.modulus) if term.modulus else value
            total = self._op(f"arith.addi {total}, {combined('muli', value, coefficient)} : index")
        return total

    def _op(self, text: str) -> str:
        self.lines.append(f"{(name := next(self._names))} = {text}")
        return name


def _merged(access: Access) -> Access:
    """With neighbouring dimensions as one wherever they are the digits of one index."""
    shape, indices = list[int](), list[Index]()
    for size, index in zip(access.tensor.shape, access.indices, strict=True):
        if indices and index.digits and indices[-1].digit_loops == index.digit_loops:
            shape[-1], indices[-1] = shape[-1] * size, weighted_sum([(indices[-1], size), (index, 1)])
        else:
            shape.append(size)
            indices.append(index)
    return Access(access.tensor._replace(shape=tuple(shape)), tuple(indices))


def _typed(operands: Sequence[_Operand]) -> str:
    return f"{', '.join(each.name for each in operands)} : {', '.join(each.type for each in operands)}"
