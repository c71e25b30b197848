"""Spares PyTorch's export some bookkeeping that takes a sixth of a small compile.

Neither change affects what is exported.
"""

import functools
import typing

import torch._export.utils
import torch._ops


def install():
    # It looks up every composite operator by name, again for each namespace in each export.
    utils = torch._export.utils
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    # An annotation is evaluated 12,000 times in each export, and only typing's name caches that.
    torch._ops.Callable = typing.Callable
