"""Makes C operations into operators of `torch.ops.libmoe`.

The dispatcher costs more host time than a decode step's kernels take, so a call goes through it
only when something there needs to see it: a tracer, a dispatch mode or a tensor subclass.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._autograd import _get_current_graph_task_keep_graph
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from libmoe._library import SIGNATURES, Error, Status
from libmoe.torch._first_order import Gradients, first_order
from libmoe.torch._launch import Allocate, Launcher
from libmoe.torch._options import SCHEMA_TYPES
from libmoe.torch._repeat import Tensors

_library = torch.library.Library("libmoe", "DEF")
_PLAIN = {type(None), Tensor, torch.nn.Parameter}


def _intercepted(tensors: Any) -> Any:
    """The first tensor is never None."""
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing():
        return True
    return not _PLAIN.issuperset(map(type, tensors)) or tensors[0].is_meta


def needs_grad(tensors: Tensors) -> bool:
    if is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return False


def _define(
    name: str,
    arguments: Sequence[str],
    result_count: int,
    real: Callable[..., Any],
    fake: Callable[..., Any],
) -> Any:
    schema = f"{name}({', '.join(arguments)}) -> ({', '.join(['Tensor?'] * result_count)})"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"libmoe::{name}", fake, lib=_library)
    return getattr(torch.ops.libmoe, name).default


def _option_arguments(options: Sequence[str]) -> list[str]:
    return [f"{SCHEMA_TYPES[name]} {name}" for name in options]


class Writer:
    """A C operation as it is: it writes into tensors that the caller gives, and has no gradient.

    `overwrites` are flags that spend an input. The operator's schema promises not to, so they are
    off in a call through the dispatcher.
    """

    def __init__(self, operation: str, options: str = "", overwrites: str = "") -> None:
        operands = SIGNATURES[operation].operands
        self.tensors = tuple(operands)
        self.options = tuple(options.split())
        self._overwrites = tuple(overwrites.split())
        self._launcher = Launcher(operation, self.tensors, self.options + self._overwrites)
        arguments = [
            f"Tensor({name}!)? {name}" if operand.output else f"Tensor? {name}"
            for name, operand in operands.items()
        ]
        arguments += _option_arguments(self.options)
        self.op = _define(f"{operation}_into", arguments, 0, self._real, lambda *_: None)

    def _real(self, *arguments: Any) -> None:
        count = len(self.tensors)
        self._launcher.launch(
            arguments[:count], arguments[count:] + (False,) * len(self._overwrites)
        )

    def __call__(self, given: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Takes operands and options by name, and from `given` those that the operation has."""
        values = {**given, **named} if given else named
        tensors = list(map(values.get, self.tensors))
        options = tuple([values[name] for name in self._launcher.options])
        if _intercepted(tensors):
            detached = [None if tensor is None else tensor.detach() for tensor in tensors]
            self.op(*detached, *options[: len(self.options)])
        else:
            self._launcher.launch(tensors, options)


class Backward(NamedTuple):
    """What a gradient function is told."""

    saved: dict[str, Any]  # the forward's options, carried tensors and saved tensors
    wanted: frozenset[str]  # the arguments that need a gradient
    grads: dict[str, Any]  # of the results; None where a result was not used
    ctx: Any

    def claim(self, name: str) -> bool:
        """Whether a saved result that only backward reads may now be overwritten.

        It may not if the graph is kept, or if a tracer, a mode or a hook could have seen it.
        """
        grads = [grad for grad in self.grads.values() if grad is not None]
        if _intercepted(grads) or _get_current_graph_task_keep_graph():
            return False
        if not getattr(self.ctx, "unobserved", False):
            return False
        if self.ctx._raw_saved_tensors[self.ctx.saved_names.index(name)].unpack_hook is not None:
            return False
        # Should this backward fail, autograd refuses to repeat it on what is left.
        torch.autograd.graph.increment_version(self.saved[name])
        return True


Gradient = Callable[[Backward], Mapping[str, Tensor | None]]


class Operator:
    """A C operation that returns new tensors and has a gradient.

    Names are given as words in a string, and are those of the C operands.

    tensors, options: the arguments. A name that is also a result is one or the other in a call.
    carried: further tensors, which only the gradient uses.
    results, allocate: what it returns, and how to make it. A result that is not made is None.
    differentiable: the results that take a gradient.
    saves: for each argument that has a gradient, the arguments and results that computing it reads.
    spares: given the arguments, those of the saved that this call's gradients do without.
    """

    def __init__(
        self,
        name: str,
        *,
        operation: str | None = None,
        tensors: str,
        options: str = "",
        carried: str = "",
        results: str = "out",
        allocate: Allocate,
        differentiable: str = "out",
        saves: Mapping[str, str] | None = None,
        spares: Callable[[Mapping[str, Any]], str] = lambda _: "",
        gradient: Gradient = lambda _: {},
    ) -> None:
        self._launcher = launcher = Launcher(
            operation or name, tensors.split(), options.split(), results.split(), allocate
        )
        self._carried = carried.split()
        self._nothing_carried = (None,) * len(self._carried)
        self._kept = (*launcher.options, *self._carried)
        self._arguments = (*launcher.tensors, *self._kept)
        self._constant = [result not in differentiable.split() for result in launcher.results]
        self._saves = {argument: names.split() for argument, names in (saves or {}).items()}
        self._spares = spares
        self._gradient = gradient
        self._needs = functools.cache(self._find_needs)

        arguments = [f"Tensor? {name}" for name in launcher.tensors]
        arguments += _option_arguments(launcher.options)
        arguments += [f"Tensor? {name}" for name in self._carried]
        real, fake = self._boxed(launcher.launch), self._boxed(launcher.allocate)
        self.op = _define(name, arguments, len(launcher.results), real, fake)
        backward = first_order(self._backward)
        torch.library.register_autograd(self.op, backward, setup_context=self._save, lib=_library)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = real(*inputs)
            self._save(ctx, inputs, output)
            ctx.unobserved = True
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(f"libmoe_{name}", (torch.autograd.Function,), methods)
        # Function.apply itself first goes through every argument in Python, for torch.func's sake.
        self._record = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def __call__(self, tensors: Any, options: tuple[Any, ...] = (), carried: Tensors = ()) -> Any:
        """Returns the sequence of results. The first tensor is never None."""
        if _intercepted(tensors):
            function = self.op
        elif _are_functorch_transforms_active():
            raise Error(
                f"{self._launcher.operation}: torch.func cannot transform it", Status.UNSUPPORTED
            )
        elif needs_grad(tensors) or forward_ad._current_level >= 0:
            function = self._record  # it refuses a tangent, which a bare launch would lose
        else:
            return self._launcher.launch(tensors, options)
        results = function(*tensors, *options, *(carried or self._nothing_carried))
        return results if isinstance(results, tuple) else (results,)

    def _boxed(self, function: Callable[[Tensors, tuple[Any, ...]], Tensors]) -> Callable[..., Any]:
        """Adapts a function to the dispatcher's flat arguments and bare single result."""
        tensors_end = len(self._launcher.tensors)
        options_end = tensors_end + len(self._launcher.options)

        def boxed(*arguments: Any) -> Any:
            results = function(arguments[:tensors_end], arguments[tensors_end:options_end])
            return tuple(results) if len(results) > 1 else results[0]

        return boxed

    def _find_needs(self, flags: tuple[bool, ...]) -> tuple[frozenset[str], list[str]]:
        """For `ctx.needs_input_grad`: the wanted gradients, and the tensors that those read."""
        wanted = frozenset(compress(self._arguments, flags)).intersection(self._saves)
        return wanted, sorted({name for each in wanted for name in self._saves[each]})

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        ctx.mark_non_differentiable(
            *[t for t in compress(outputs, self._constant) if t is not None]
        )
        ctx.set_materialize_grads(False)
        ctx.wanted, ctx.saved_names = self._needs(ctx.needs_input_grad)

        values = dict(zip(self._arguments, inputs, strict=True))
        for name, result in zip(self._launcher.results, outputs, strict=True):
            if result is not None:
                values[name] = result
        for name in self._spares(values).split():
            values[name] = None
        ctx.save_for_backward(*map(values.get, ctx.saved_names))
        # Gradient buffers change between forward and backward, which saved tensors must not.
        ctx.kept = inputs[len(self._launcher.tensors) :]

    def _backward(self, ctx: Any, tensors: Tensors, grads: Tensors) -> Gradients:
        gradients: Mapping[str, Tensor | None] = {}
        if ctx.wanted and any(grad is not None for grad in grads):
            saved = dict(zip(self._kept, ctx.kept, strict=True))
            saved.update(zip(ctx.saved_names, tensors, strict=True))
            if not saved.get("train", True):
                raise Error(
                    f"{self._launcher.operation}: it was traced without gradients, and so keeps "
                    "nothing for backward; trace or export it with gradients enabled"
                )
            named_grads = dict(zip(self._launcher.results, grads, strict=True))
            gradients = self._gradient(Backward(saved, ctx.wanted, named_grads, ctx))
        return tuple(map(gradients.get, self._arguments))
