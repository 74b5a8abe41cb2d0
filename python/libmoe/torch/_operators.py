"""Makes C operations into operators of `torch.ops.libmoe`.

The dispatcher costs more host time than a decode step's kernels take, so a call goes through it
only when something there needs to see it: a tracer, a dispatch mode or a tensor subclass.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch._C._autograd import _get_current_graph_task_keep_graph
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from libmoe._library import SIGNATURES
from libmoe.torch._first_order import Gradients, first_order
from libmoe.torch._launch import Allocate, Launcher
from libmoe.torch._options import SCHEMA_TYPES
from libmoe.torch._repeat import Tensors

_library = torch.library.Library("libmoe", "DEF")
_PLAIN = {type(None), Tensor, torch.nn.Parameter}


def _intercepted(first: Tensor, tensors: Tensors) -> bool:
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing():
        return True
    return not _PLAIN.issuperset(map(type, tensors)) or first.is_meta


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
        values = {**(given or {}), **named}
        tensors = [values.get(name) for name in self.tensors]
        options = tuple([values[name] for name in self.options])
        present = [tensor for tensor in tensors if tensor is not None]
        if _intercepted(present[0], present):
            self.op(*[None if tensor is None else tensor.detach() for tensor in tensors], *options)
        else:
            self._launcher.launch(tensors, options + tuple([values[n] for n in self._overwrites]))


class Backward(NamedTuple):
    """What a gradient function is told."""

    saved: dict[str, Any]  # the forward's options, carried tensors and saved tensors
    wanted: set[str]  # the arguments that need a gradient
    grads: dict[str, Any]  # of the results; None where a result was not used
    ctx: Any

    def claim(self, name: str) -> bool:
        """Whether a saved result that only backward reads may now be overwritten.

        It may not if the graph is kept, or if a tracer, a mode or a hook could have seen it.
        """
        grads = [grad for grad in self.grads.values() if grad is not None]
        if _intercepted(grads[0], grads) or _get_current_graph_task_keep_graph():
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
        self._arguments = (*launcher.tensors, *launcher.options, *self._carried)
        self._differentiable = differentiable.split()
        self._saves = {argument: names.split() for argument, names in (saves or {}).items()}
        self._spares = spares
        self._gradient = gradient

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
        self._record = function.apply

    def __call__(self, tensors: Any, options: tuple[Any, ...] = (), carried: Tensors = ()) -> Any:
        """Returns the sequence of results. The first tensor is never None."""
        if _intercepted(tensors[0], tensors):
            function = self.op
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

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = dict(zip(self._arguments, inputs, strict=True))
        outputs = output if isinstance(output, tuple) else (output,)
        named = zip(self._launcher.results, outputs, strict=True)
        results = {name: result for name, result in named if result is not None}
        ctx.mark_non_differentiable(*(results[n] for n in results if n not in self._differentiable))
        ctx.set_materialize_grads(False)

        ctx.wanted = {name for name in self._saves if getattr(values[name], "requires_grad", False)}
        ctx.saved_names = sorted({name for wanted in ctx.wanted for name in self._saves[wanted]})
        values |= results | dict.fromkeys(self._spares(values).split())
        ctx.save_for_backward(*[values[name] for name in ctx.saved_names])
        # Gradient buffers change between forward and backward, which saved tensors must not.
        ctx.kept = {name: values[name] for name in (*self._launcher.options, *self._carried)}

    def _backward(self, ctx: Any, tensors: Tensors, grads: Tensors) -> Gradients:
        gradients: Mapping[str, Tensor | None] = {}
        if ctx.wanted and any(grad is not None for grad in grads):
            saved = ctx.kept | dict(zip(ctx.saved_names, tensors, strict=True))
            named_grads = dict(zip(self._launcher.results, grads, strict=True))
            gradients = self._gradient(Backward(saved, ctx.wanted, named_grads, ctx))
        return tuple(gradients.get(name) for name in self._arguments)
