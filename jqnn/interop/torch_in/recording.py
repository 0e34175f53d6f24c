"""Running a module once, and noting each operator that it calls.

Operators are seen at PyTorch's dispatcher, where each has one name and one schema however it was
spelled. Indexing and reading sizes never get there, so they are seen as Python calls.
"""

import contextlib
import inspect
import itertools
import linecache
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jqnn.interop.operators import Refusal
from jqnn.interop.torch_in.exported import module_paths
from jqnn.interop.torch_in.fake_sizes import FakeSizes
from jqnn.interop.torch_in.memory import Memory
from jqnn.interop.torch_in.operators.shapes import COPIES
from jqnn.interop.torch_in.packed import under
from jqnn.interop.torch_in.sizes import SIZE_USE, Size, plain
from jqnn.interop.torch_in.steps import (
    MemoryFormat,
    Recorded,
    Result,
    Run,
    Span,
    Value,
    leaves,
    mapped,
)
from jqnn.interop.torch_in.table import OPERATORS, is_spelled_out, operator_key
from jqnn.interop.torch_in.tensors import pytorch, qparams_of, type_name

# These reach a tensor's values without the dispatcher.
_BYPASSES = (
    *("item", "tolist", "__bool__", "__int__", "__float__"),
    *("numpy", "__array__", "__dlpack__", "data_ptr", "data=", "apply_"),
)
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")  # so do these, given a list
_EXPORTED_SIZES = {"sym_size.int": "size", "sym_numel.default": "numel"}


def record(
    module: Any, args: tuple[Any, ...], engine: str, fake_sizes: FakeSizes | None = None
) -> Run:
    """`args` may be written to. The module and the random state are left as they were."""
    torch = pytorch()
    recorder = _Recorder(module, fake_sizes)
    with (
        under(engine),
        torch.inference_mode(),  # or autograd would take operators apart before they are seen
        torch.random.fork_rng(devices=[]),
        _restored(module, recorder.on_replaced),
    ):
        recorder.run.inputs = [recorder.result(t, is_live=True) for t in jax.tree.leaves(args)]
        with _watching(recorder):
            outputs = module(*args)
        recorder.run.outputs = mapped(recorder.argument, outputs)
    return recorder.run


class _Recorder:
    def __init__(self, module: Any, fake_sizes: FakeSizes | None) -> None:
        self._fake_sizes = fake_sizes
        self.run, self._torch, self._memory = Run(), pytorch(), Memory()
        self._root = type(module).__name__
        self._paths = {id(child): path for path, child in module.named_modules()}
        self._origins = {id(child): module_paths(child) for child in module.modules()}
        self._numbers = itertools.count()
        self._live: set[Value] = set()  # those that depend on the inputs' values
        self._is_inside = False  # a step that is being recorded as a whole

    def on_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_inside:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", "") + "=" * (name == "__set__")
        name = _EXPORTED_SIZES.get(name, name)
        if name == "data":
            return args[0].detach()  # the same, but through the dispatcher
        if any(isinstance(x, Size | slice) for x in leaves((args, kwargs))):
            args, kwargs = mapped(plain, (args, kwargs))
        if name in ("__getitem__", "__setitem__"):
            written = args[0] if name == "__setitem__" else None
            named = dict(zip(("self", "index", "value"), args, strict=False))
            types = [getattr(x, "dtype", type(x)) for x in leaves(args[1])]
            if written is None and (bool in types or self._torch.bool in types):
                name += " by a mask"
            return self._step(f"Tensor.{name}", named, written, lambda a: function(*a.values()))
        lists = [x for x in args if isinstance(x, list | tuple)] if name in _CONSTRUCTORS else []
        if name in _BYPASSES or any(map(self._is_tensor, leaves(lists))):
            label = f"torch.{name} of a list of tensors" if lists else f"Tensor.{name}"
            return self._step(label, {"of": args}, None, lambda _: function(*args, **kwargs))
        result = function(*args, **kwargs)
        if name == "__len__":
            self.report("len", result)
            return self._read(result)
        if name in ("size", "shape", "numel", "nelement"):
            sizes = mapped(lambda n: Size(self._read(n), self), result)
            return self._torch.Size(sizes) if isinstance(result, tuple) else sizes
        if name == "interpolate" and (factors := kwargs.get("scale_factor")) is not None:
            space = args[0].shape[2:]
            for size, factor in zip(space, np.broadcast_to(factors, len(space)), strict=True):
                self.report("scale", size, float(factor))
        return result

    def on_operator(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns NotImplemented for an operator that should be seen as its parts."""
        if self._is_inside:
            return op(*args, **kwargs)
        if isinstance(op, self._torch._ops.HigherOrderOperator):  # such as `cond`
            name = f"higher_order::{op.name()}"
            return self._step(name, {"of": args}, None, lambda _: op(*args, **kwargs))
        schema = op._schema
        named = {a.name: a.default_value for a in schema.arguments}
        given = [a.name for a in schema.arguments[: len(args)]]
        named |= dict(zip(given, args, strict=True)) | kwargs
        targets = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        is_in_place = bool(targets) and targets == given[:1]
        name = schema.name.removesuffix("_") if is_in_place else schema.name
        name += ".out" if targets and not is_in_place else ""
        is_known = operator_key(name, self._is_quantized(named)) in OPERATORS
        if (not is_known or is_spelled_out(op.name())) and self._has_parts(op, named):
            return NotImplemented

        def perform(a: Mapping[str, Any]) -> Any:
            return op(*(a[key] for key in given), **{key: a[key] for key in kwargs})

        written = named[targets[0]] if targets else None
        if named.get("inplace") and name.startswith("quantized::relu6"):
            written = args[0]  # its schema does not say so
        is_random = self._torch.Tag.nondeterministic_seeded in op.tags
        return self._step(name, named, written, perform, is_random)

    def on_replaced(self, path: str, old: Any) -> None:
        if self._is_tensor(old) and self._memory.value(old) is not None:
            self.run.refusals.append(Refusal("a change of the module's state", path))

    def argument(self, x: Any) -> Any:
        torch = self._torch
        if isinstance(x, slice):
            return mapped(self.argument, Span(x.start, x.stop, x.step))
        if isinstance(x, torch.dtype | torch.device | torch.layout | torch.memory_format):
            return type_name(x)
        if not self._is_tensor(x):
            return plain(x)
        if (value := self._memory.value(x)) is None:
            if self._memory.is_own(x):
                self._refuse("a view that was made without PyTorch's operators")
            value = Value(next(self._numbers))
            self._memory.hold(x, value, is_foreign=True)
            self.run.constants[value] = x
        elif self._memory.is_stale(x):
            self._refuse("a tensor that was changed through another view")
        return value

    def result(self, t: Any, is_live: bool) -> Result:
        value = Value(next(self._numbers))
        self._memory.hold(t, value)
        if is_live:
            self._live.add(value)
        is_coded = is_live and t.is_quantized and not self.run.refusals
        qparams, content = qparams_of(t) if is_coded else None, None if is_live else t.clone()
        return Result(value, tuple(t.shape), type_name(t.dtype), qparams, content)

    def _step(
        self,
        name: str,
        named: dict[str, Any],
        written: Any,
        perform: Callable[[Mapping[str, Any]], Any],
        is_random: bool = False,
    ) -> Any:
        self._is_inside = True
        try:
            key = operator_key(name, self._is_quantized(named))
            if self._fake_sizes is not None and name not in COPIES:
                named = self._fake_sizes.restored(key, named)
            settings = mapped(self.argument, named)
            arguments = tuple(settings.values())
            values = [x for x in leaves(arguments) if isinstance(x, Value)]
            is_live = is_random or not self._live.isdisjoint(values)
            why_not = OPERATORS[key].why_not(settings) if key in OPERATORS else ""
            if is_live and (why_not or key not in OPERATORS):
                self._refuse(key, why_not)
            if written is not None and any(map(self._memory.is_foreign, leaves(written))):
                self._refuse("a change of the module's state")
            if self.run.refusals or name == "aten::lift_fresh":
                named = mapped(self._expendable, named)
            layout = self._layout(next(iter(named.values()), None))
            output = perform(named)

            tensors = list(filter(self._is_tensor, leaves(output if written is None else written)))
            if name in COPIES and not why_not:
                self._memory.hold(tensors[0], values[0])
                return output
            for tensor in tensors if written is not None else ():
                self._memory.write(tensor)
            results = tuple(self.result(t, is_live) for t in tensors)
            key += f" with {why_not}" if why_not else ""
            self.run.steps.append(Recorded(key, self._node(), arguments, results, layout))
            return output
        finally:
            self._is_inside = False

    def report(self, use: str, *operands: Any) -> None:
        self.run.steps.append(Recorded(SIZE_USE + use, self._node(), operands))
        frame = inspect.currentframe() if use in ("len", "int") else None
        while frame is not None and frame.f_code is not record.__code__:
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("jqnn", "torch"):
                self.run.literals.update(
                    n for n in leaves(frame.f_code.co_consts) if type(n) is int
                )
            frame = frame.f_back

    def real_size(self, number: int) -> int:
        self.run.sizes.append(number)
        return number if self._fake_sizes is None else self._fake_sizes.real_size()

    def _read(self, size: int) -> int:
        self.report("read", size)
        return size if self._fake_sizes is None else self._fake_sizes.read()

    def _refuse(self, operator: str, setting: str = "") -> None:
        refusal = Refusal(operator, self._node(), setting)
        if refusal not in self.run.refusals:
            self.run.refusals.append(refusal)

    def _node(self) -> str:
        """The path of the innermost module that is running or was exported, else an FX node."""
        frame = inspect.currentframe()
        while frame is not None:
            code = frame.f_code
            if code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in self._paths:
                path = self._paths[id(frame.f_locals["self"])]
                if not code.co_filename.startswith("<eval_with_key>"):
                    return path or self._root
                line = linecache.getline(code.co_filename, frame.f_lineno, frame.f_globals)
                origins, name = self._origins[id(frame.f_locals["self"])], "".join(line.split()[:1])
                return ".".join(filter(None, (path, origins.get(name) or name))) or self._root
            frame = frame.f_back
        return self._root

    def _is_tensor(self, x: Any) -> bool:
        return isinstance(x, self._torch.Tensor)

    def _is_quantized(self, named: dict[str, Any]) -> bool:
        return any(self._is_tensor(x) and x.is_quantized for x in leaves(named))

    def _has_parts(self, op: Any, named: dict[str, Any]) -> bool:
        keys = self._torch.DispatchKey
        has_kernel = self._is_quantized(named) and op.has_kernel_for_dispatch_key(keys.QuantizedCPU)
        return op.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd) and not has_kernel

    def _expendable(self, x: Any) -> Any:
        return x.clone() if self._is_tensor(x) and self._memory.is_foreign(x) else x

    def _layout(self, first: Any) -> MemoryFormat:
        tensors = list(filter(self._is_tensor, leaves(first)))
        formats = {4: self._torch.channels_last, 5: self._torch.channels_last_3d}
        return MemoryFormat(
            all(t.is_contiguous() for t in tensors),
            all(
                t.ndim in formats and t.is_contiguous(memory_format=formats[t.ndim])
                for t in tensors
            ),
        )


@contextlib.contextmanager
def _watching(recorder: _Recorder) -> Iterator[None]:
    torch = pytorch()

    class Calls(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return recorder.on_call(func, args, kwargs or {})

    class Operators(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[name-defined]
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # spares the seconds that importing the compiler takes

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            with torch._C.DisableTorchFunction():
                result = recorder.on_operator(func, args, kwargs or {})
                if result is not NotImplemented:
                    return result
                with self:
                    parts = torch.DispatchKey.CompositeImplicitAutograd
                    return func._op_dk(parts, *args, **kwargs or {})

    with Calls(), Operators():
        yield


@contextlib.contextmanager
def _restored(module: Any, on_replaced: Callable[[str, Any], None]) -> Iterator[None]:
    """Undoes the assignments that `forward` makes to its modules."""
    tables = [
        (path, table, dict(table))
        for path, child in module.named_modules()
        for table in (vars(child), child._buffers, child._parameters)
    ]
    try:
        yield
    finally:
        for path, table, before in tables:
            for key in {*table, *before}:
                if key not in before:
                    del table[key]
                elif key not in table or table[key] is not before[key]:
                    on_replaced(f"{path}.{key}".lstrip("."), before[key])
                    table[key] = before[key]
