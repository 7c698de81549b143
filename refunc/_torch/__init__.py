"""Every private torch API that refunc uses, so that a torch upgrade is checked in one place.

The rest of refunc writes `_torch.name`, whichever module here holds the name.
Only what every feature needs is imported with a module. Anything else is imported in the function that uses it,
so that only its callers fail without it.
"""

from refunc.errors import check_torch_version

try:
    from torch._dispatch.python import enable_python_dispatcher as python_dispatcher
    from torch._export.verifier import Verifier
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode

    from .archives import *
    from .autograd import *
    from .collectives import *
    from .dispatch import *
    from .edge import *
    from .export import *
    from .graphs import *
    from .higher_order_ops import *
    from .lowering import *
    from .modules import *
    from .operators import *
    from .programs import *
    from .proofs import *
    from .shapes import *
    from .tables import *
    from .tensors import *
    from .tracers import *
except (ImportError, AttributeError) as error:
    check_torch_version(error)
    raise
