"""OLMo 3: OLMo 2, with a window in three layers of four. Those have their own rotary scheme."""

from trace_jax.models.decoder import Decoder
from trace_jax.models.families import Config, _positions, llama, olmo2
from trace_jax.models.families._positions import FULL, SLIDING

_BASE = 500_000


def read(config: Config) -> Decoder:
    config = config.with_defaults(sliding_window=4096)
    base = config.take("rope_theta", float, _BASE)
    if window := _positions.window(config, lambda depth: depth % 4 != 3):
        sliding = llama.rotary(_positions.of_layer_type(config, SLIDING, base))
        # Version 4 gives these layers `rope_theta`, and version 5 the default.
        by_default = llama.rotary(_positions.of_layer_type(config, SLIDING, _BASE))
        _positions.require_one_reading(sliding == by_default, "rope_theta")
        window = window._replace(rotary=sliding)
    return olmo2.read(_positions.of_layer_type(config, FULL, base), window)
