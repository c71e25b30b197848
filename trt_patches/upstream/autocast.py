"""The stock autocast's rules that need calibration data."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule

from .names import hook


def calibrated_exclusions(gm: GraphModule, settings: Any) -> set[str]:
    """Names of the nodes whose recorded values are too large or whose reductions are too deep."""
    state = vars(settings)  # the records must not stay: settings are saved with the engine
    if "autocast_calibration_trace" in state:  # from 2.15
        records = state.pop("autocast_calibration_trace")
    else:
        records = (state.pop("autocast_intermediate_node_outputs", {}),)
    classifier = hook("autocast_classifier")(
        gm.graph.nodes,
        max_output_threshold=settings.autocast_max_output_threshold,
        max_depth_of_reduction=settings.autocast_max_depth_of_reduction,
    )
    return set(classifier.run(*records)[1])
