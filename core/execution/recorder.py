"""Record a pure function of tensors once, and replay it as a flat list of an eager backend's own calls.

On a small model most of the time goes on the Python that joins the layers. A replay leaves that out, with
every result that nothing uses and all work on constants.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from twinrl.core.errors import UnsupportedError
from twinrl.core.execution.compiling import (
    CompileWarning,
    Inputs,
    Nest,
    Program,
    PureFunction,
    describe_failure,
)
from twinrl.core.ops import Ops, Tensor

_ARITHMETIC = ("add", "sub", "mul", "truediv")
_REFLECTED = (*_ARITHMETIC, "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_PLAIN = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "getitem")
# Recording the parts of these leaves their constants out of the replay, or sees inside their callbacks.
_BY_PARTS = ("pick", "one_hot", "scan")


class Symbol:
    """Stands for a tensor during recording. Its shape and type can be read, and its values cannot."""

    __array_ufunc__ = None

    def __init__(self, recorder: "Recorder", value: Tensor) -> None:
        self.recorder, self._value, self.name = recorder, value, recorder.new_name()
        self.shape, self.dtype, self.ndim = value.shape, value.dtype, len(value.shape)

    def __bool__(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("a tensor's values cannot be read while a function is being recorded.")

    __array__ = __iter__ = __bool__


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Symbol, *others: Any) -> Any:
        if name in _ARITHMETIC and isinstance(others[0], int | float) and "float" in str(self.dtype):
            others = (self.recorder.ops.asarray(others[0]),)  # Converted once, and not at each replay.
        return self.recorder.call(function, *((*others, self) if reflected else (self, *others)))

    return method


for _name in (*_REFLECTED, *_PLAIN):
    setattr(Symbol, f"__{_name}__", _operator(_name))
for _name in _REFLECTED:
    setattr(Symbol, f"__r{_name}__", _operator(_name, reflected=True))


def _map(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, Mapping):
        return {key: _map(function, item) for key, item in nest.items()}
    if type(nest) in (list, tuple):
        return type(nest)(_map(function, item) for item in nest)
    return function(nest)


def _symbols(nest: Any) -> Iterator[Symbol]:
    if isinstance(nest, Symbol):
        yield nest
    elif isinstance(nest, Mapping | list | tuple):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _symbols(item)


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any


class Recorder:
    """Takes the place of `ops`: it runs each operation, and notes those that depend on a `symbol`."""

    def __init__(self, ops: Ops) -> None:
        self.ops, self.dtype, self.lowest = ops, ops.dtype, ops.lowest
        self._steps: list[_Step] = []
        self._constants: dict[str, Any] = {}
        self._count = 0

    def __getattr__(self, name: str) -> Any:
        if name in _BY_PARTS:
            return getattr(Ops, name).__get__(self)
        function = getattr(self.ops, name)
        return lambda *arguments, **keywords: self.call(function, *arguments, **keywords)

    def tracing(self) -> bool:
        return True

    def has_values(self) -> bool:
        return False

    def shape(self, x: Tensor) -> tuple[int, ...]:
        return tuple(x.shape)

    def to_numpy(self, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "values cannot be read, nor drawn at random, while a function is being recorded."
        )

    random = to_numpy

    def new_name(self) -> str:
        self._count += 1
        return f"x{self._count}"

    def symbols(self, nest: Any) -> Any:
        """A symbol for each tensor of the function's inputs."""
        return _map(lambda value: Symbol(self, value), nest)

    def variables(self, nest: Any) -> Any:
        """A symbol for each of some tensors that stay the same objects, and change in place."""
        found = self.symbols(nest)
        self._constants |= {symbol.name: symbol._value for symbol in _symbols(found)}
        return found

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Run and note a function of tensors, which may be nested in lists, tuples and dicts."""
        given = {id(symbol._value): symbol for symbol in _symbols((arguments, keywords))}
        values, named = _map(lambda x: x._value if isinstance(x, Symbol) else x, (arguments, keywords))
        result = function(*values, **named)
        if not given:
            return result
        # An operation that changes nothing returns its input. So may NumPy's scalars, which it shares.
        if id(result) in given and len(result.shape):
            return given[id(result)]
        self._steps.append(_Step(function, arguments, keywords, self.symbols(result)))
        return self._steps[-1].result

    def as_one_step(self, function: Callable[..., Any], *tensors: Any) -> Any:
        return self.call(functools.partial(function, self.ops), *tensors)

    def finish(self, inputs: Any, outputs: Any) -> Callable[[Any], Any]:
        """The replay: a function from a nest like `inputs` to one like `outputs`."""
        needed, lines = {symbol.name for symbol in _symbols(outputs)}, [f"return {self._source(outputs)}"]
        for step in reversed(self._steps):
            if any(symbol.name in needed for symbol in _symbols(step.result)):
                read = {symbol.name for symbol in _symbols(step[1:3])}
                if finished := read - needed - set(self._constants):
                    lines.append(f"del {', '.join(sorted(finished))}")
                needed |= read
                listed = [
                    *map(self._source, step.arguments),
                    *(f"{k}={self._source(x)}" for k, x in step.keywords.items()),
                ]
                lines += self._unpack(step.result, f"{self._source(step.function)}({', '.join(listed)})")
        lines += self._unpack(inputs, "inputs")
        # Only names made here enter the source: keys and values reach it as constants.
        exec("def replay(inputs):\n    " + "\n    ".join(reversed(lines)), self._constants)
        replay: Callable[[Any], Any] = self._constants["replay"]
        return replay

    def _unpack(self, nest: Any, source: str) -> list[str]:
        """The lines, last first, that give each symbol in `nest` its part of `source`."""
        if isinstance(nest, Symbol):
            return [f"{nest.name} = {source}"]
        whole = self.new_name()
        parts = nest.items() if isinstance(nest, Mapping) else enumerate(nest)
        lines = [line for key, part in parts for line in self._unpack(part, f"{whole}[{self._source(key)}]")]
        return [f"del {whole}", *lines, f"{whole} = {source}"]

    def _source(self, value: Any) -> str:
        if isinstance(value, Symbol):
            return value.name
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{self._source(k)}: {self._source(x)}" for k, x in value.items()) + "}"
        if next(_symbols(value), None) is not None:
            return ("[{}]" if isinstance(value, list) else "({},)").format(
                ", ".join(map(self._source, value))
            )
        self._constants[name := self.new_name()] = value
        return name


class RecordingCompiler:
    """The `Compiler` of a backend that runs eagerly.

    Args:
        ops: The backend's operations.
        weights: Tensors that stay the same objects and change in place, in any nest.
    """

    def __init__(self, ops: Ops, weights: Nest = ()) -> None:
        self._ops = ops
        self._weights = weights

    def __call__(self, function: PureFunction, example: Inputs) -> Program:
        recorder: Any = Recorder(self._ops)
        inputs = recorder.symbols(example)
        try:
            outputs = function(recorder, recorder.variables(self._weights), inputs)
        except (UnsupportedError, TypeError, AttributeError, ValueError) as error:
            obstacle = describe_failure(error)
        else:
            replay: Program = recorder.finish(inputs, outputs)
            return replay

        step_by_step = functools.partial(function, self._ops, self._weights)
        step_by_step(example)  # An error that is not the recorder's own is raised here.
        warnings.warn(
            f"twinrl cannot compile this model, so it runs step by step and more slowly. {obstacle}",
            CompileWarning,
            stacklevel=1,
        )
        return step_by_step
