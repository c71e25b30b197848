"""The stages of a compile, and the ways in which a patch adds a step to one.

`route.py` lists the stages. An upstream function that several patches need is intercepted here,
once, on behalf of its stage.
"""

from . import route
from .converting import Convert, adapt, observe
from .decomposing import change_decompositions, decompose_first
from .placement import keep_in_pytorch, leave_to_pytorch
from .rewriting import guard_again, rewrite
from .rules import Match, Pass, Purpose, Rule, calls_of
from .wrapping import Arguments, Proceed, around, enter, set_defaults

__all__ = [
    "Arguments",
    "Convert",
    "Match",
    "Pass",
    "Proceed",
    "Purpose",
    "Rule",
    "adapt",
    "around",
    "calls_of",
    "change_decompositions",
    "decompose_first",
    "enter",
    "guard_again",
    "keep_in_pytorch",
    "leave_to_pytorch",
    "observe",
    "rewrite",
    "route",
    "set_defaults",
]
