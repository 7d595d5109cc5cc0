import jax
import jax.numpy as jnp
import numpy as np
import pytest

from trace_jax import TraceError, site
from trace_jax.computation import Program
from trace_jax.tracing.sites import sites_in, visiting


@pytest.mark.parametrize("reverse", [False, True])
def test_sites_are_visited_in_the_order_in_which_they_run(reverse):
    def inner(x, _):
        return site(2 * x, "feed_forward"), None

    @jax.checkpoint
    def outer(x, added):
        x = jax.jit(lambda y: site(y + added, "heads"))(x)
        return jax.lax.scan(inner, x, length=2)[0], None

    def function():
        return jax.lax.scan(outer, site(jnp.ones(()), "heads"), jnp.arange(3.0), reverse=reverse)[0]

    kinds = [found.kind for found in sites_in(function)]
    assert kinds == ["heads", *["heads", "feed_forward", "feed_forward"] * 3]
    extras = [10.0 * index for index in range(10)]
    result, readings = visiting(function, lambda kind, x, extra: (x + extra, x), extras)
    expected, x, added = [1], 1 + extras[0], iter([2, 1, 0] if reverse else [0, 1, 2])
    for kind, extra in zip(kinds[1:], extras[1:], strict=True):
        expected.append(x + next(added) if kind == "heads" else 2 * x)
        x = expected[-1] + extra
    np.testing.assert_array_equal([*readings, result], [*expected, x])


def test_a_site_that_cannot_be_reached_is_refused():
    with pytest.raises(TraceError, match="inside a `cond`"):
        sites_in(lambda x: jax.lax.cond(x > 0, lambda: site(x, "heads"), lambda: x), 1.0)
    with pytest.raises(TraceError, match="Did you mean 'heads'"):
        site(1.0, "head")


def test_marking_a_site_leaves_the_model_the_one_that_was_trained():
    def hashes(mark):
        def parts(w, _):
            return {"gradient": jax.grad(lambda v: jnp.sum(mark(jnp.sin(v), "heads") ** 2))(w)}

        return Program(parts, np.ones(3, np.float32)).traced.hashes

    assert hashes(site) == hashes(lambda x, _: x) != hashes(lambda x, _: 2 * x)
