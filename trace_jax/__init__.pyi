from .batches.layout import Batch
from .checkpoints.trajectory import Trajectory, open_checkpoints
from .errors import TraceError
from .estimators.dimension import two_nn
from .estimators.hessian import hessian_trace, hvp, top_eigenvalues
from .estimators.similarity import cka, mutual_information
from .models.adapters import from_function, from_linen, from_nnx
from .models.huggingface import from_pretrained
from .models.model import Model
from .models.torch_adapter import from_torch
from .tracing.sites import site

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
