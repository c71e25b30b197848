"""The upstream autocast's rules that need calibration data."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule

from .names import hook

# From 2.15 an engine's settings lose the data, and keep the result under this name for refit.
_RECORD = "_autocast_calibrated_high_precision_nodes"


def calibrated_exclusions(gm: GraphModule, settings: Any) -> set[str]:
    """Names of the nodes whose recorded values are too large or whose reductions are too deep."""
    state = vars(settings)  # the records must not stay: settings are saved with the engine
    if "autocast_calibration_trace" in state:  # from 2.15
        records = state.pop("autocast_calibration_trace")
    else:
        records = (state.pop("autocast_intermediate_node_outputs", {}),)
    if settings.autocast_calibration_dataloader is None:
        return _replayed(gm, state[_RECORD])
    classifier = hook("autocast_classifier")(
        gm.graph.nodes,
        max_output_threshold=settings.autocast_max_output_threshold,
        max_depth_of_reduction=settings.autocast_max_depth_of_reduction,
    )
    names = set(classifier.run(*records)[1])
    if _RECORD in state:
        state[_RECORD] = frozenset(names)
    return names


def is_calibrated(settings: Any) -> bool:
    """By data, or by what an earlier compile recorded of its data."""
    recorded = getattr(settings, _RECORD, None) is not None
    return recorded or settings.autocast_calibration_dataloader is not None


def copy_record(source: Any, target: Any) -> None:
    if _RECORD in vars(source):
        vars(target)[_RECORD] = vars(source)[_RECORD]


def _replayed(gm: GraphModule, names: frozenset[str]) -> set[str]:
    if missing := names - {node.name for node in gm.graph.nodes}:
        raise ValueError(
            f"calibration kept {', '.join(sorted(missing))} in float32, but this model has no such "
            "node: compile it afresh with autocast_calibration_dataloader"
        )
    return set(names)
