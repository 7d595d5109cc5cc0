"""The flags of `freeze` and `sweep`."""

import dataclasses

from trace_experiments.replicates import REPLICATES
from trace_jax.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class FreezeFlags(Settings):
    """Times are in the run's unit: epochs for Alchemy, else steps."""

    at: str = setting(
        "", "Times to freeze at: 5,20,40 or start:stop:stride. Default: 5 across the stages."
    )
    frozen: str = setting(
        "",
        "Layers, components, blocks or heads to freeze, one to a fork. L0H0+L0H1 freezes both, and "
        "'none' nothing. Default: every layer but the head.",
    )
    stages: str = setting(
        "", "Thresholds to time in place of the run's own; the first is the anchor."
    )
    tolerance: float = setting(
        0.0, "A delay that does not count. 0 is 10 epochs, or one measuring interval.", least=0
    )
    replicates: int = setting(
        REPLICATES,
        "Pairs of forks on new orders of batches. 3 show only a large delay; 1 gives no verdict.",
        least=1,
    )
    max_delay: int = setting(
        0, "Give a fork up this long after its twin's last stage; 0 is the run's budget.", least=0
    )


@dataclasses.dataclass(frozen=True)
class SweepFlags(Settings):
    sizes: str = setting("", "TRACE's sizes to run, such as small,medium,large.")
    ablations: str = setting("", "Ablations to run, such as none,no_ffn,single_head.")
    seeds: str = setting("", "Seeds to run, such as 0,1,2.")
