"""What the model's own code asks of its sizes.

Export answers as if no size were 0 or 1, and keeps no guard for such an answer.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from trt_patches.errors import package_of
from trt_patches.patching.edits import Edits
from trt_patches.upstream.pytorch import expression_of


@dataclass
class Answers:
    """Each is a statement about sizes that was true for the trace."""

    choices: list[Any] = field(default_factory=list)  # from a yes or a no
    numbers: list[Any] = field(default_factory=list)  # from reading a size as an int


@contextlib.contextmanager
def answering(reversed_: Collection[Any], at_once: bool) -> Iterator[Answers]:
    """The model gets the opposite answer to the choices in `reversed_`.

    With `at_once`, each of its comparisons gives a plain bool, as some operators demand.
    """
    answers, thread = Answers(), threading.get_ident()
    settled: dict[int, Any] = {}  # by the identity of such an answer: itself, and its question
    stock_bool, stock_int = torch.SymBool.__bool__, torch.SymInt.__int__

    def is_the_model() -> bool:
        return threading.get_ident() == thread and package_of(sys._getframe(2)) != "torch"

    def comparing(relation: Any, stock: Any) -> Any:
        """Sizes are positive symbols, so SymPy answers a comparison with 0 on the spot."""

        def compare(size: Any, other: Any) -> Any:
            result = stock(size, other)
            if isinstance(result, torch.SymBool) and isinstance(other, int):
                if expression_of(result).is_Atom and not expression_of(size).is_number:
                    settled[id(result)] = (
                        result,
                        relation(expression_of(size), other, evaluate=False),
                    )
            if isinstance(result, torch.SymBool) and (reversed_ or at_once) and is_the_model():
                # In `n > 1 and flag`, a false answer is handed on, perhaps to an operator.
                _, asked = settled.get(id(result), (result, expression_of(result)))
                if at_once or asked in reversed_ or sympy.Not(asked) in reversed_:
                    return choose(result, True)
            return result

        return compare

    def choose(question: Any, is_noted: bool) -> bool:
        if isinstance(question, bool):
            return question
        answer = bool(stock_bool(question))
        _, asked = settled.get(id(question), (question, expression_of(question)))
        choice = asked if answer else sympy.Not(asked)
        answers.choices += [choice] * is_noted
        return answer != (is_noted and choice in reversed_)

    def number(size: torch.SymInt) -> int:
        expression, value = expression_of(size), int(stock_int(size))
        if is_the_model() and not expression_of(size).is_number:
            answers.numbers.append(sympy.Eq(expression, value))
        return value

    with Edits() as edits:
        edits.set(torch.SymBool, "__bool__", lambda q: choose(q, is_the_model()))
        edits.set(torch.SymBool, "__int__", lambda q: int(choose(q, is_the_model())))
        edits.set(torch.SymInt, "__bool__", lambda n: choose(n != 0, is_the_model()))
        edits.set(torch.SymInt, "__int__", number)
        edits.set(torch.SymInt, "__index__", number)
        for name in ("eq", "ne", "lt", "le", "gt", "ge"):
            stock = getattr(torch.SymInt, f"__{name}__")
            edits.set(torch.SymInt, f"__{name}__", comparing(getattr(sympy, name.title()), stock))
        yield answers
