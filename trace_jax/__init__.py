"""Models, checkpoints and estimators, in pure JAX."""

import typing

from trace_jax import lazy

if typing.TYPE_CHECKING:
    from trace_jax.batches.packing import Batch
    from trace_jax.checkpoints.trajectory import Trajectory, open_checkpoints
    from trace_jax.errors import TraceError
    from trace_jax.estimators.dimension import two_nn
    from trace_jax.estimators.hessian import hessian_trace, hvp, top_eigenvalues
    from trace_jax.estimators.information import mutual_information
    from trace_jax.estimators.similarity import cka
    from trace_jax.models.adapters import from_function, from_linen, from_nnx
    from trace_jax.models.model import Model
    from trace_jax.models.pretrained.model import from_pretrained
    from trace_jax.models.torch_adapter import from_torch
    from trace_jax.tracing.sites import site
else:
    __getattr__, __dir__ = lazy.exported(
        __name__,
        {
            "batches.packing": ["Batch"],
            "checkpoints.trajectory": ["Trajectory", "open_checkpoints"],
            "errors": ["TraceError"],
            "estimators.dimension": ["two_nn"],
            "estimators.hessian": ["hessian_trace", "hvp", "top_eigenvalues"],
            "estimators.information": ["mutual_information"],
            "estimators.similarity": ["cka"],
            "models.adapters": ["from_function", "from_linen", "from_nnx"],
            "models.model": ["Model"],
            "models.pretrained.model": ["from_pretrained"],
            "models.torch_adapter": ["from_torch"],
            "tracing.sites": ["site"],
        },
    )

__all__ = [
    "Batch",
    "Model",
    "TraceError",
    "Trajectory",
    "cka",
    "from_function",
    "from_linen",
    "from_nnx",
    "from_pretrained",
    "from_torch",
    "hessian_trace",
    "hvp",
    "mutual_information",
    "open_checkpoints",
    "site",
    "top_eigenvalues",
    "two_nn",
]
