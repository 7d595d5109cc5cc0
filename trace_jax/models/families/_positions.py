"""Reading how a family's attention depends on position: its rotary scheme and its window.

Version 5 of transformers gathers in `rope_parameters` what version 4 wrote apart.
"""

import math
from collections.abc import Callable

from trace_jax.errors import require
from trace_jax.models.decoder import Window
from trace_jax.models.families import Config, require_built_in
from trace_jax.models.rotary import LongRope, Rotary, Yarn

FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL = "original_max_position_embeddings"  # the context before it was stretched
_STRETCHES = ("short_factor", "long_factor")


def rope_of(config: Config) -> Config:
    gathered = config.take("rope_parameters", dict, {})
    return Config(config.take("rope_scaling", dict, {}) or gathered, config.ignored)


def rope_type(rope: Config) -> str:
    return rope.take("rope_type", str, rope.take("type", str, "default"))


def rotary(config: Config, head_width: int, base: float, share: float | None = None) -> Rotary:
    """`base` and `share` are those of version 4.

    `share` is the part of a head that turns, in a family that lets it vary.
    """
    rope = rope_of(config)
    base = rope.take("rope_theta", float, base)
    part = 1.0 if share is None else rope.take("partial_rotary_factor", float, share)
    require(0 <= part <= 1, f"its rotary part is {part} of a head. Give 0 to 1.")
    # Some versions write these again under names that others do not read, so they must agree.
    config.only("rope_theta", base)
    for holder in (config, rope):
        holder.only("partial_rotary_factor", part)
    width, kind = int(head_width * part), rope_type(rope)
    require_built_in(width % 2 == 0, f"its rotary part has the odd width {width}.")
    require_built_in(
        kind in ("default", "linear", "llama3", "yarn", "longrope"),
        f"rope_type = {kind!r} is not implemented.",
    )
    for name, value in rope.given.items():
        is_known = name in _STRETCHES or f"rope_parameters.{name}" in config.ignored
        require_built_in(
            is_known or not isinstance(value, dict | list),
            f"rope_parameters.{name} makes positions differ by layer or by axis, which is not "
            "implemented.",
        )
    if kind in ("default", "linear"):
        return Rotary(base, width, rope.take("factor", float) if kind == "linear" else 1.0)
    context = config.take("max_position_embeddings", int, 2048)
    original = rope.take(ORIGINAL, int, config.take(ORIGINAL, int, context))
    config.only(ORIGINAL, original)
    if kind == "llama3":
        blend = tuple(rope.take(f"{end}_freq_factor", float) / original for end in ("low", "high"))
        return Rotary(base, width, rope.take("factor", float), blend)
    stretch = rope.take("factor", float, context / original)
    return (_yarn if kind == "yarn" else _long_rope)(rope, base, width, stretch, original)


def _yarn(rope: Config, base: float, width: int, stretch: float, original: int) -> Yarn:
    def pair_turning(times: float) -> float:
        """The number of the pair that turns so often in the original context."""
        return width / 2 * math.log(original / (2 * math.pi * times), base)

    def gain_at(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(stretch, 1))

    start = pair_turning(rope.take("beta_fast", float, 0) or 32)
    end = pair_turning(rope.take("beta_slow", float, 0) or 1)
    if rope.given.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    slope, shared = (rope.take(name, float, 0) for name in ("mscale", "mscale_all_dim"))
    usual = gain_at(slope) / gain_at(shared) if slope and shared else gain_at(1)
    ramp = max(start, 0), min(end, width - 1)
    return Yarn(base, width, stretch, ramp=ramp, gain=rope.take("attention_factor", float, usual))


def _long_rope(rope: Config, base: float, width: int, stretch: float, original: int) -> LongRope:
    def stretches(name: str) -> tuple[float, ...]:
        found = rope.take(name, list)
        require(
            len(found) == width // 2 and all(isinstance(x, int | float) and x > 0 for x in found),
            f"{name} needs {width // 2} positive numbers, one for each rotary pair. Mend it.",
        )
        return tuple(map(float, found))

    short, long = map(stretches, _STRETCHES)
    usual = math.sqrt(1 + math.log(max(stretch, 1), original))
    gain = rope.take("attention_factor", float, usual)
    return LongRope(base, width, short=short, long=long, longest_short=original, gain=gain)


def require_one_reading(condition: object, option: str) -> None:
    """No fallback can mend this, since the installed version may not be the one that trained."""
    require(
        condition,
        f"versions of transformers differ in what they make of its {option}. Give rope_parameters "
        f"an entry for {FULL} and one for {SLIDING}, as the model was trained.",
    )


def of_layer_type(config: Config, kind: str, base: float) -> Config:
    """As if all layers turned as one kind does, in a family where each kind has its own scheme."""
    gathered = config.take("rope_parameters", dict, {})
    scaling = config.take("rope_scaling", dict, {}) if kind == FULL else {}
    is_plain = gathered in ({}, {"rope_type": "default", "rope_theta": base})
    require_one_reading(is_plain or gathered.keys() & {FULL, SLIDING}, "rope_parameters")
    require_one_reading("rope_type" in scaling or "type" not in scaling, "rope_scaling.type")
    own = {"rope_theta": base} | Config(gathered).take(kind, dict, {}) | scaling
    for holder in (gathered, own):  # transformers looks for it outside the entry that it is for
        Config(holder, config.ignored).only("truncate", True)
    unread = dict.fromkeys(("rope_scaling", "rope_theta", ORIGINAL))
    return config.changed(rope_parameters=own, **unread)


def window(config: Config, slides: Callable[[int], bool]) -> Window | None:
    """`slides` says which layers have one, counted from 0, where there is no `layer_types`."""
    count = config.take("num_hidden_layers", int)
    kinds = config.take("layer_types", list, [SLIDING if slides(i) else FULL for i in range(count)])
    require(len(kinds) == count, f"it has {count} layers and {len(kinds)} layer_types. Mend it.")
    for kind in kinds:
        require_built_in(kind in (FULL, SLIDING), f"{kind!r} in layer_types is not implemented.")
    layers = tuple(depth for depth, kind in enumerate(kinds) if kind == SLIDING)
    return Window(config.take("sliding_window", int), layers) if layers else None


def window_in_every_layer(config: Config) -> Window | None:
    """If it has a `sliding_window`."""
    has_one = config.given.get("sliding_window") is not None
    return window(config.changed(layer_types=None), lambda _: has_one)
