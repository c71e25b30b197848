"""aten.cov, and through it corrcoef"""

from __future__ import annotations

import torch
from torch import Tensor

from trt_patches.patching import compilation
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="`cov` and `corrcoef` cannot be exported, since they branch on the value of a tensor.",
    fix="Traces a formula without a branch. It does not check that the weights are valid.",
    symptoms=("DataDependentOutputException: aten.equal.default",),
)

_COV = torch.ops.aten.cov.default
_KEY = torch.DispatchKey.CompositeImplicitAutograd


def cov(
    x: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    compilation.note(__name__)
    x = x if x.dim() > 1 else x.reshape(1, -1)
    weights = (
        aweights if fweights is None else fweights if aweights is None else fweights * aweights
    )

    def weighted(y: Tensor) -> Tensor:
        return y if weights is None else y * weights

    total = x.new_full((), x.shape[1], dtype=torch.int64) if weights is None else weights.sum()
    lost = correction * weighted(aweights).sum() / total if aweights is not None else correction
    centred = x - weighted(x).sum(1, keepdim=True) / total
    result = centred.mm(weighted(centred).T.conj()) / (total - lost).clamp(min=0)
    return result[0, 0] if x.shape[0] == 1 else result


def _forget() -> None:
    """Only a registration makes the operator forget the kernel that it has looked up."""
    del _COV.py_kernels[_KEY]
    _COV.py_impl(_KEY)(cov)
    del _COV.py_kernels[_KEY]


def install(edits: Edits) -> None:
    """Eager calls never reach a kernel that is registered in this way. Only tracing does."""
    if _KEY not in _COV.py_kernels:
        _COV.py_impl(_KEY)(cov)
        edits.callback(_forget)


def cases() -> list[Case]:
    return [Case("a covariance matrix", lambda x: x.cov(), rows()[:1])]
