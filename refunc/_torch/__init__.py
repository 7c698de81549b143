"""Every private torch API that refunc uses, so that a torch upgrade is checked in one place.

The rest of refunc writes `_torch.name`, whichever module here holds the name.
"""

import torch

SUPPORTED = "2.13 and 2.14"

try:
    from torch._dispatch.python import enable_python_dispatcher as python_dispatcher
    from torch._export.verifier import TrainingIRVerifier, Verifier
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode

    from .archives import *
    from .collectives import *
    from .dispatch import *
    from .edge import *
    from .graphs import *
    from .higher_order_ops import *
    from .modules import *
    from .operators import *
    from .proofs import *
    from .shapes import *
    from .tables import *
    from .tensors import *
    from .tracers import *
except (ImportError, AttributeError) as error:
    raise ImportError(f"refunc supports torch {SUPPORTED}, and torch {torch.__version__} differs: {error}") from error
