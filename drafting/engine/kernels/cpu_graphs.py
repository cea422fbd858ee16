"""What CUDA graphs are to a GPU, for a draft model on a CPU: record a pass once, then repeat it.

A small model spends more time in Python than in its kernels. Compiling cures that in minutes;
recording takes one pass. Attention stays one operation, which reads the current batch by itself.
Only drafters are run so: the target verifies every draft, so a fault here cannot cost a token.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from vllm.logger import init_logger

logger = init_logger("vllm.paceline")

# A graph keeps all its intermediate results, and in a larger pass Python's share is small.
_MAX_TOKENS = 16
_DEPENDS_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ONLY_ALLOCATES = {"aten::empty", "aten::empty_like", "aten::empty_strided", "aten::new_empty"}


class Graphed:
    """Stands in for a model's `forward`, with a graph for each number of tokens."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._graphs: dict[Any, _Graph] = {}
        self._repeatable = True

    def __call__(self, **inputs: Any) -> Any:
        if self._repeatable and inputs["positions"].shape[-1] <= _MAX_TOKENS:
            try:
                return tree_map_only(torch.Tensor, torch.clone, self._run(inputs).output)
            except Exception as error:
                logger.warning("The draft model runs without graphs, which is slower: %r", error)
                self._repeatable, self._graphs = False, {}
        return self._forward(**inputs)

    def _run(self, inputs: dict[str, Any]) -> "_Graph":
        key = tuple((name, getattr(value, "shape", value)) for name, value in inputs.items())
        if key in self._graphs:
            self._graphs[key].replay(inputs)
        else:
            self._graphs[key] = _Graph(self._forward, inputs)
        return self._graphs[key]


class _Graph(TorchDispatchMode):
    """Every tensor keeps its place in memory, so views need not be taken again."""

    def __init__(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> None:
        super().__init__()
        self._calls: list[tuple[Callable[[], Any], Any]] = []
        self._inputs = {name: x.clone() for name, x in inputs.items() if torch.is_tensor(x)}
        with self:
            self.output = forward(**inputs | self._inputs)

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `_op` is the kernel's entry, past checks in Python that take longer than it does.
        call = partial(op._op, *args, **kwargs or {})
        if _DEPENDS_ON_DATA.intersection(op.tags):
            raise ValueError(f"{op} lets its data steer the pass")
        result = call()
        results = _storages(result)
        if results - _storages((args, kwargs)):
            if op._schema.name not in _ONLY_ALLOCATES:
                self._calls.append((call, result))
        elif op._schema.is_mutable or not results:
            self._calls.append((call, None))
        return result

    def replay(self, inputs: dict[str, Any]) -> None:
        for name, place in self._inputs.items():
            place.copy_(inputs[name])
        for call, places in self._calls:
            result = call()
            if isinstance(places, torch.Tensor):
                places.copy_(result)
            elif places:
                for place, part in zip(places, result, strict=True):
                    place.copy_(part)


def _storages(values: Any) -> set[int]:
    """Empty tensors aside: vLLM's write to the KV cache returns one, and must be repeated."""
    tensors = (x for x in tree_leaves(values) if torch.is_tensor(x) and x.numel())
    return {x.untyped_storage().data_ptr() for x in tensors}
