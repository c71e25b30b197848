from support.harness import compile_model, rand, upstream

import trt_patches
from trt_patches.patching.edits import Edits


def cache_key(function, **given):
    keys = []

    def record(inner, module, inputs, settings, **options):
        keys.append(upstream.hook("cache_key")(module, inputs, settings))
        return inner(module, inputs, settings, **options)

    with Edits() as edits:
        edits.intercept(upstream.hook("convert_module"), record)
        compile_model(function, (rand(3, 3),), **given)
    return keys[0]


def test_the_engine_cache_key(monkeypatch):
    keys = [cache_key(lambda x: x.softmax(0)), cache_key(lambda x: x.softmax(1))]
    assert cache_key(lambda x: x.softmax(0)) == keys[0]
    keys.append(cache_key(lambda x: x.softmax(0), use_fp32_acc=False))
    monkeypatch.setattr(trt_patches.version, "__version__", "99")
    keys.append(cache_key(lambda x: x.softmax(0)))
    trt_patches.apply(skip="slice")
    keys.append(cache_key(lambda x: x.softmax(0)))
    assert len(set(keys)) == 5


def test_the_stock_cache_key_ignores_the_converters():
    trt_patches.apply(only="slice")
    key = cache_key(lambda x: x[1:] * 2)
    trt_patches.revert()
    assert cache_key(lambda x: x[1:] * 2) == key
