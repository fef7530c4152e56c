"""A traced program's FLOPs and memory, without compiling it, and so for a device that is not here.

The memory is an estimate from a model of XLA: operations run in the order in which they were traced, elementwise
ones fuse into whatever reads them, and an array is freed after its last use.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call", "cond"}
_VIEWS = {"reshape", "squeeze", "stop_gradient", "name"}
_READ_STORED = ("dot_general", "conv_", "sort", "top_k", "triangular_solve", "custom_linear_solve", "scan", "while")
_WRITE_STORED = (*_READ_STORED, "result", "reduce_", "argm", "scatter", "cum")

_order = itertools.count()


class Cost(NamedTuple):
    flops: int  # of matrix products and convolutions, with recomputation
    work_bytes: int  # at the peak, beside the arguments


@dataclasses.dataclass(eq=False)
class _Value:
    """An array, and the operation that makes it."""

    size: int = 0
    operation: str = "argument"
    operands: Sequence["_Value"] = ()
    cost: Cost = Cost(0, 0)
    time: int = dataclasses.field(default_factory=lambda: next(_order))


def _array(atom: core.Var | core.Literal) -> jax.core.ShapedArray:
    return atom.aval  # type: ignore[return-value]


def _body(equation: core.JaxprEqn) -> core.Jaxpr:
    """Of branches by platform, the default one; of other branches, the longest."""
    params = equation.params
    bodies = params.get("branches") or [
        params[name] for name in ("jaxpr", "call_jaxpr", "body_jaxpr") if name in params
    ]
    bodies = bodies[-1:] if params.get("branches_platforms") else bodies
    return max((getattr(body, "jaxpr", body) for body in bodies), key=lambda body: len(body.eqns))


def _results(equation: core.JaxprEqn, operands: list[_Value], rounded: dict[_Value, _Value]) -> list[_Value]:
    name, outputs = equation.primitive.name, [_array(variable) for variable in equation.outvars]
    sizes = [output.size * output.dtype.itemsize for output in outputs]
    if name in _CALLS:
        body = _body(equation)
        return _inline(body, operands[len(operands) - len(body.invars) :], rounded)
    if name in _VIEWS:
        return operands[:1]
    if name in ("scan", "while"):
        body, rounds = _body(equation), equation.params.get("length", 1)
        inner = cost_of(body)
        loop = _Value(0, name, operands, Cost(inner.flops * rounds, inner.work_bytes))
        # A loop that carries an argument on, such as the state of the rows, updates it in place.
        given = {_array(atom) for atom, value in zip(equation.invars, operands, strict=True) if _is_argument(value)}
        in_place = [
            each.shape == _array(own).shape and each in given and each.ndim > 4
            for each, own in zip(outputs, body.outvars, strict=True)
        ]
        return [_Value(0 if kept else size, "result", [loop]) for size, kept in zip(sizes, in_place, strict=True)]
    if name == "shard_map":
        inner, mesh = cost_of(_body(equation)), equation.params["mesh"]
        devices = math.prod(mesh.shape.values())
        whole = _Value(0, "scan", operands, Cost(inner.flops * devices, inner.work_bytes))
        return [_Value(size, "result", [whole]) for size in sizes]
    if name == "conv_general_dilated":
        kernel, features = _array(equation.invars[1]), equation.params["dimension_numbers"].rhs_spec[0]
        return [_Value(sizes[0], name, operands, Cost(2 * outputs[0].size * kernel.size // kernel.shape[features], 0))]
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(_array(equation.invars[0]).shape[axis] for axis in contracted)
        return [_Value(sizes[0], name, operands, Cost(2 * depth * outputs[0].size, 0))]
    if name == "convert_element_type" and outputs[0].dtype.itemsize == 2:
        if operands[0].operation == "dot_general":  # a product rounds its own result
            operands[0].size = sizes[0]
            return operands
        return [rounded.setdefault(operands[0], _Value(sizes[0], name, operands))]  # once, however many ask
    return [_Value(size, name, operands) for size in sizes]


def _is_argument(value: _Value) -> bool:
    return value.operation == "argument"


def _inline(jaxpr: core.Jaxpr, arguments: Sequence[_Value], rounded: dict[_Value, _Value]) -> list[_Value]:
    """The results, as a graph without calls."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(atoms: Iterable[core.Var | core.Literal]) -> list[_Value]:
        return [values[atom] if isinstance(atom, core.Var) and atom in values else _Value() for atom in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _results(equation, read(equation.invars), rounded), strict=True))
    return read(jaxpr.outvars)


def _needed(results: Iterable[_Value]) -> list[_Value]:
    seen, waiting = set(), list(results)
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            waiting += value.operands
    return sorted(seen, key=lambda value: value.time)


def cost_of(jaxpr: core.Jaxpr) -> Cost:
    """Elementwise results are taken to overwrite the arguments, as those of a train step or a loop do."""
    values = _needed(_inline(jaxpr, [_Value() for _ in jaxpr.invars], {}))
    stored = {value for value in values if value.operation.startswith(_WRITE_STORED)}
    stored |= {each for value in values if value.operation.startswith(_READ_STORED) for each in value.operands}
    times = {value: index for index, value in enumerate(values)}
    last_use = dict(times)
    for value in reversed(values):  # a fused operation reads its operands whenever it is read itself
        for operand in value.operands:
            last_use[operand] = max(last_use[operand], (times if value in stored else last_use)[value])
    change = np.zeros(len(values) + 1, np.int64)
    for value in stored:
        for size, end in ((value.size, last_use[value]), (value.cost.work_bytes, times[value])):
            change[times[value]] += size
            change[end + 1] -= size
    return Cost(sum(value.cost.flops for value in values), int(change.cumsum().max()))
