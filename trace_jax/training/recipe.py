"""The settings of the optimisers that can be named in a flag."""

import dataclasses

from trace_jax.errors import require, unknown
from trace_jax.settings import BETA_1, BETA_2, Settings, setting

# Each name, with the settings of its own that it reads.
NAMED = {
    "adamw": ("beta_1", "beta_2"),
    "adam": ("beta_1", "beta_2"),
    "sgd": ("momentum",),
    "muon": ("momentum", "beta_1", "beta_2"),
}


@dataclasses.dataclass(frozen=True)
class OptimiserConfig(Settings):
    """The defaults are TRACE's."""

    optimiser: str = setting(
        "adamw", f"{', '.join(NAMED)}, or a module:function that returns an optax transformation."
    )
    learning_rate: float = setting(1e-3, "Peak learning rate.", above=0)
    warmup_steps: int = setting(1000, "Steps of linear warm-up.", least=0)
    schedule: str = setting(
        "constant", "The rate after warm-up.", choices=("constant", "cosine", "cosine_restarts")
    )
    decay_steps: int = setting(
        0, "Length of one cosine. 0 is the whole run, or a quarter of it with restarts.", least=0
    )
    final_learning_rate: float = setting(0.0, "The rate at the bottom of a cosine.", least=0)
    weight_decay: float = setting(
        0.0, "Decoupled for adamw and muon; added to the gradient for adam and sgd.", least=0
    )
    clip_norm: float = setting(0.0, "Limit on the gradient's norm; 0 is none.", least=0)
    beta_1: float = setting(BETA_1, "Adam's decay of gradients.", least=0, below=1)
    beta_2: float = setting(BETA_2, "Adam's decay of squared gradients.", least=0, below=1)
    momentum: float = setting(0.9, "The momentum of sgd and muon.", least=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_named and self.optimiser not in NAMED:
            raise unknown("optimiser", self.optimiser, [*NAMED, "module:function"])
        for name in ("beta_1", "beta_2", "momentum"):
            require(
                name in NAMED.get(self.optimiser, ())
                or getattr(self, name) == getattr(OptimiserConfig, name),
                f"The optimiser {self.optimiser} does not read {name}. Leave it out.",
            )
        require(
            self.schedule == "constant" or self.final_learning_rate <= self.learning_rate,
            f"final_learning_rate ({self.final_learning_rate}) is above learning_rate "
            f"({self.learning_rate}); lower it.",
        )

    @property
    def is_named(self) -> bool:
        return ":" not in self.optimiser

    @property
    def is_adam(self) -> bool:
        return self.optimiser in ("adamw", "adam")
