"""Models, checkpoints and estimators, in pure JAX."""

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
