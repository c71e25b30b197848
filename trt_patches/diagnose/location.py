"""What `locate` returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Location:
    """True if an operator or an option is at fault. Otherwise the model agrees with eager."""

    builds: int
    problem: str | None = None
    node: str | None = None  # its name in the exported program
    operator: str | None = None
    call: str | None = None  # with types and shapes
    module_path: str | None = None
    source: str | None = None  # file:line
    code: str | None = None
    torch_executed_ops: tuple[str, ...] = ()
    avoided: bool = False  # whether the whole model was right with that setting
    remaining: str | None = None  # if not, the problem with that setting
    also_possible: tuple[str, ...] = ()  # earlier nodes, at which the program could not be cut
    options: tuple[str, ...] = ()  # the model is right without these

    def __bool__(self) -> bool:
        return self.problem is not None

    def __repr__(self) -> str:
        if not self:
            return "The compiled model agrees with eager PyTorch on these inputs."
        without = f"the model is right without {', '.join(self.options)}"
        if self.node is None:
            return f"An option is at fault: {without}\n  problem: {self.problem}"
        setting = f"torch_executed_ops={set(self.torch_executed_ops)}"
        lines = [
            f"First departure from eager PyTorch, after {self.builds} builds: {self.call}",
            f"problem: {self.problem}",
            f"module: {self.module_path or 'the model itself'}",
            f"source: {self.source}: {self.code}" if self.source else "source: not recorded",
            f"avoid it with {setting}"
            if self.avoided
            else f"{setting} is not enough: {self.remaining}",
        ]
        if self.options:
            lines.append(without)
        if self.also_possible:
            lines.append(f"it may start earlier, at {', '.join(self.also_possible)}")
        return "\n  ".join(lines)
