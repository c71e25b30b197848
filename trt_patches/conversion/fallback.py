"""Leaving nodes to PyTorch, and saying why."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from trt_patches.errors import LOG
from trt_patches.fx.marks import DECLINED
from trt_patches.fx.nodes import describe
from trt_patches.patching import journal
from trt_patches.patching.edits import Edits
from trt_patches.upstream.interpreter import is_converting
from trt_patches.upstream.registry import hide_converters

Declines = Callable[[Node, Any], str | None]  # of a node and the settings: the reason, if any


def declined(patch: str, node: Node, reason: str | None) -> bool:
    """Logs a reason once, though a node is looked up many times."""
    journal.note(patch, reason)
    if reason and node.meta.get(DECLINED) != reason:
        node.meta[DECLINED] = reason
        LOG.debug("%s runs in PyTorch: %s", describe(node), reason)
    return bool(reason)


def may_choose(settings: Any) -> bool:
    """Whether a node may be declined for speed alone: not where an engine must hold it."""
    return not (getattr(settings, "require_full_compilation", False) or is_converting())


def keep_in_pytorch(edits: Edits, declines: Declines) -> None:
    """For nodes of any operator. It overrules every converter, the user's too."""

    def hides(node: Node, settings: Any) -> bool:
        if declined(edits.name, node, declines(node, settings)):
            return True
        wholes = node.all_input_nodes[:1] if node.target is operator.getitem else ()
        return any(declines(whole, settings) for whole in wholes)  # a tuple cannot enter an engine

    hide_converters(edits, hides)
