"""What `explain` is asked."""

import dataclasses

from trace_jax.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class Question(Settings):
    """Times are in the run's unit: epochs for Alchemy, else steps."""

    near: int = setting(
        -1,
        "A time in the transition to test; -1 is the one with the strongest candidate.",
        least=-1,
    )
    at: int = setting(
        -1, "The time to fork at; -1 is as long before the transition as it lasts.", least=-1
    )
    candidates: int = setting(
        0,
        "Heads to freeze, with up to as many controls; 0 is those that stand out, up to 4.",
        least=0,
    )
    replicates: int = setting(5, "Forks of each head, on new orders of batches.", least=2)
    max_delay: int = setting(
        0, "Give a fork up this long after its twin's transition; 0 is the run's budget.", least=0
    )
