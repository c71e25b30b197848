import pytest
from packaging.version import Version
from support.harness import upstream

from trt_patches.upstream import names, versions


@pytest.mark.parametrize(
    ("given", "base"),
    [
        ("1.4.0.76", "10.16"),
        ("1.5.0", "11.0"),
        ("1.6.1.120", "11.2"),
        ("1.8", "11.4"),
        ("10.15.1.29", "10.15.1.29"),
        ("11.1", "11.1"),
    ],
)
def test_rtx_counts_as_the_tensorrt_beneath_it(given, base):
    assert versions.base_version(given) == Version(base)


@pytest.mark.parametrize("name", names._PLACES)
def test_a_hook_exists_on_just_the_releases_stated(name):
    if upstream.has(name):
        assert upstream.hook(name) is not None
    else:
        with pytest.raises(LookupError):
            upstream.hook(name)
