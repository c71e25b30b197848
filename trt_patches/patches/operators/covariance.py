"""aten.cov, and through it corrcoef"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import GraphModule

from trt_patches.fx.emit import keep_check
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, rewrite, route

PATCH = Patch(
    fault="`cov` and `corrcoef` cannot be exported, since they branch on the value of a tensor.",
    fix="Traces a formula without a branch, and checks any weights after the engines have run.",
    symptoms=("DataDependentOutputException: aten.equal.default",),
)

_COV = torch.ops.aten.cov.default
_ASSERT, _PREFIX = torch.ops.aten._assert_async.msg, "cov(): "
_KEY = torch.DispatchKey.CompositeImplicitAutograd


def _require(holds: object, message: str) -> None:
    """A tensor is checked on the host, since a failure on a GPU would break CUDA."""
    if isinstance(holds, Tensor):
        _ASSERT(torch.ops.aten._to_copy(holds, device=torch.device("cpu")), _PREFIX + message)
    elif not holds:
        raise RuntimeError(_PREFIX + message)


def cov(
    x: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    compilation.note(__name__)
    _require(x.dim() <= 2 and x.dtype != torch.bool, "the input must be a matrix of numbers")
    x = x if x.dim() > 1 else x.reshape(1, -1)
    for name, given in (("fweights", fweights), ("aweights", aweights)):
        if given is not None:
            fits = given.dim() <= 1 and given.numel() == x.shape[1]
            _require(fits, f"{name} must have one element for each observation")
            is_typed = (
                given.is_floating_point() == (name == "aweights") and given.dtype != torch.bool
            )
            _require(is_typed, f"{name} cannot be {given.dtype}")
            _require((given >= 0).all(), f"{name} cannot be negative")
    weights = (
        aweights if fweights is None else fweights if aweights is None else fweights * aweights
    )

    def weighted(y: Tensor) -> Tensor:
        return y if weights is None else y * weights

    total = x.new_full((), x.shape[1], dtype=torch.int64) if weights is None else weights.sum()
    if weights is not None:
        _require(total != 0, "weights sum to zero, can't be normalized")
    lost = correction * weighted(aweights).sum() / total if aweights is not None else correction
    centred = x - weighted(x).sum(1, keepdim=True) / total
    result = centred.mm(weighted(centred).T.conj()) / (total - lost).clamp(min=0)
    return result[0, 0] if x.shape[0] == 1 else result


def _keep_checks(gm: GraphModule) -> bool:
    asserts = gm.graph.find_nodes(op="call_function", target=_ASSERT)
    ours = [node for node in asserts if node.args[1].startswith(_PREFIX)]
    for node in ours:
        keep_check(node, on_the_host=True)
    return bool(ours)


def _forget() -> None:
    """Only a registration makes the operator forget the kernel that it has looked up."""
    del _COV.py_kernels[_KEY]
    _COV.py_impl(_KEY)(cov)
    del _COV.py_kernels[_KEY]


def install(edits: Edits) -> None:
    """Eager calls never reach a kernel that is registered in this way. Only tracing does."""
    rewrite(edits, route.NORMALIZE, Pass(_keep_checks, Purpose.REQUIRED))
    if _KEY not in _COV.py_kernels:
        _COV.py_impl(_KEY)(cov)
        edits.callback(_forget)


def cases() -> list[Case]:
    return [Case("a covariance matrix", lambda x: x.cov(), rows()[:1])]
