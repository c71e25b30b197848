"""The rules of docs/architecture.md, read off the source."""

import ast
import graphlib
import re
from collections import defaultdict

import pytest
from support.harness import ROOT

from trt_patches.patching import catalog, edits, installed
from trt_patches.pipeline import route
from trt_patches.pipeline.stage import Stage

SOURCE = ROOT / "trt_patches"
TREES = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
BASE = {"pipeline", "fx", "upstream", "patching"}
# What each package may import, besides itself and the modules in the root.
BELOW = {
    "archive": {"fx", "upstream"},
    "patches": {"archive", "mending", "reference", "conversion", "network", *BASE},
    "conversion": {"network", *BASE},
    "pipeline": BASE,
    "network": set(),
    "fx": {"upstream"},
    "upstream": {"patching"},
    "patching": set(),
    "mending": {"fx", "upstream"},
    "reference": {"fx", "upstream"},
    "diagnose": {"mending", "reference", *BASE},
    "tuning": {"diagnose", *BASE},
    "check": {"diagnose", *BASE},
}


def parts_of(path):
    return path.relative_to(SOURCE).with_suffix("").parts


def imports(path):
    """Each as the parts of its dotted name, below trt_patches."""
    for node in ast.walk(TREES[path]):
        if isinstance(node, ast.ImportFrom):
            module = tuple((node.module or "").split(".")) if node.module else ()
            if node.level or module[0] == "trt_patches":
                base = parts_of(path)[: -node.level] + module if node.level else module[1:]
                yield from ((*base, alias.name) for alias in node.names)


@pytest.mark.once
def test_imports_point_down_and_no_patch_imports_another():
    for path in TREES:
        here = parts_of(path)
        for there in imports(path):
            if here[0] in BELOW and there[0] in BELOW and there[0] != here[0]:
                assert there[0] in BELOW[here[0]], (path, there)
            if (here[0], there[0]) == ("fx", "upstream"):
                assert there[1] == "pytorch", (path, there)
            if here[0] == there[0] == "patches":
                assert here[:3] == there[:3], (path, there)


@pytest.mark.once
def test_the_network_package_has_no_cycle():
    paths = [path for path in TREES if parts_of(path)[0] == "network"]
    graph = {path.stem: {there[1] for there in imports(path)} for path in paths}
    assert "net" in graphlib.TopologicalSorter(graph).static_order()


@pytest.mark.once
def test_private_names_stay_in_upstream():
    for path, tree in TREES.items():
        if parts_of(path)[0] == "upstream":
            continue
        for node in ast.walk(tree):
            if isinstance(node, (ast.Attribute, ast.Import, ast.ImportFrom)):
                text = ast.unparse(node)
                foreign = text.removeprefix("from ").removeprefix("import ").startswith("torch")
                assert not (foreign and re.search(r"\._[^_]", text) and "ops." not in text), (
                    path,
                    text,
                )
                assert not text.endswith((".node.expr", ".node.shape_env", "._schema")), path


@pytest.mark.parametrize("name", catalog.NAMES)
def test_a_patch_has_its_record_models_and_test(name):
    module = catalog.load(name)
    assert catalog.record(name) == module.PATCH
    assert module.PATCH.releases
    assert module.cases()
    assert (ROOT / "tests/patches" / catalog.GROUPS[name] / f"test_{name}.py").exists()


@pytest.mark.once
def test_released_names_stay():
    released = """alias arange attention_heads attention_mask attention_sizes build_errors cat
    cumsum data_dependent empty_operands engine_cache expand full_compilation gather grid_tables
    group_norm
    half_division index index_put item launches layer_norm mixed_precision options partition_edges
    repeat rms_norm scatter size_ranges slice sort torchscript where whole_attention write_back"""
    assert set(released.split()) <= set(catalog.NAMES)


def test_each_upstream_function_is_intercepted_once():
    assert installed.applied
    for function, interception in edits._intercepted.items():
        ours = {wrapper for rank, wrapper in interception.entries if rank == installed._RANK}
        assert len(ours) <= 1, (function, ours)


def test_every_step_has_its_place_in_the_route():
    stages = {name: stage for name, stage in vars(route).items() if isinstance(stage, Stage)}
    for name, stage in stages.items():
        assert set(stage.order) <= set(catalog.NAMES), name
        if name not in ("DECOMPOSE", "PLACE"):
            assert {step.patch for step in stage.steps} <= set(stage.order), name
    changers = defaultdict(set)
    for patch, changes, _ in route.DECOMPOSE.steps:
        for operator in changes:
            changers[operator].add(patch)
    shared = {patch for patches in changers.values() if len(patches) > 1 for patch in patches}
    assert shared <= set(route.DECOMPOSE.order)


@pytest.mark.once
@pytest.mark.parametrize(
    ("text", "home"),
    [("ContextVar(", "patching/compilation.py"), ('at_least("', "upstream/")],
    ids=["the state of a compile", "version checks"],
)
def test_each_has_one_home(text, home):
    found = [str(path.relative_to(SOURCE)) for path in TREES if text in path.read_text()]
    assert found
    assert all(path.startswith(home) for path in found), found
