from support.harness import DEVICE, check, rand


def test_require_full_compilation_keeps_nested_outputs():
    compiled = check(
        lambda x: {"a": [x * 2], "b": x.cumsum(0)}, [(rand(4),)], require_full_compilation=True
    )
    assert list(compiled(rand(4).to(DEVICE))) == ["a", "b"]
