import functools
import os
import subprocess
import sys
import types
import uuid

import jax
import numpy as np
import pandas as pd
import pytest
from absl import flags

from trace_analysis.replay.fingerprint import fingerprint


def long_array(middle):
    return np.insert(np.ones(2000), 1000, middle)


def closure(value):
    return lambda: value


def compiled(source, **names):
    exec(source, names := {"__name__": "notebook", **names})
    return names["f"]


def module_with(scale):
    module = types.ModuleType("users_config")
    module.SCALE = scale
    return module


def with_rule(slope):
    function = jax.custom_jvp(lambda y: y)
    function.defjvp(lambda y, dy: (y[0], slope * dy[0]))
    return function


def flags_with(scale):
    values = flags.FlagValues()
    flags.DEFINE_integer("scale", scale, "", flag_values=values)
    flags.DEFINE_string("unread", uuid.uuid4().hex, "", flag_values=values)
    return values


MAKERS = {
    "number": closure,
    "array": lambda n: closure({"w": long_array(n)}),
    "table": lambda n: closure(pd.DataFrame({"w": long_array(n)})),
    "object": lambda n: closure(types.SimpleNamespace(scale=n)),
    "generator": lambda n: closure(np.random.default_rng(n)),
    "partial": lambda n: functools.partial(jax.jit(closure), n),
    "global": lambda n: compiled("def g(): return SCALE + f()\ndef f(): return g()", SCALE=n),
    "module": lambda n: compiled("def f(): return config.SCALE", config=module_with(n)),
    "method": lambda n: compiled(f"class C:\n def m(self): return {n}\ndef f(): return C().m()"),
    "iterator": lambda n: compiled(f"class C:\n def __iter__(s): yield {n}\ndef f(): return C()"),
    "named tuple": lambda n: compiled(
        f"import typing\nclass C(typing.NamedTuple):\n def m(s): return {n}\nc = C()\nf = lambda: c"
    ),
    "mask": lambda n: closure(np.ma.masked_equal([1, 2], n)),
    "derivative rule": lambda n: closure(with_rule(n)),
    "flag": lambda n: compiled("def f(): return FLAGS.scale", FLAGS=flags_with(n)),
    "default": lambda n: compiled(f"def f(x={n}): return x"),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_it_follows_what_a_function_reads(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))


def test_comments_and_other_code_in_the_file_do_not_count():
    edited = "STEPS = 9\n\ndef f(x):\n    # why\n    return x + 1"
    assert fingerprint(compiled("def f(x): return x + 1")) == fingerprint(compiled(edited))


def test_it_is_the_same_in_another_process():
    script = """
import logging, threading, flax.linen as nn, jax, optax, scipy.stats
from trace_analysis.replay.fingerprint import fingerprint
class Net(nn.Module):
    @nn.compact
    def __call__(self, x): return nn.Dense(2)(x)
net, names = Net(), {"a", "b", "c"}
others = [logging.getLogger(), threading.Lock(), optax.adam(1.0), scipy.stats.norm(0, 2)]
print(fingerprint(jax.jit(lambda v, x: (net.apply(v, x), "a" in {"a", "b"}, names, others))))
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second
