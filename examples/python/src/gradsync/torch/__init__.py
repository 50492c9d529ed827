"""A drop-in replacement for `torch.nn.parallel.DistributedDataParallel`."""

from gradsync.torch import _version_check as _version_check  # before the extension is loaded
from gradsync.torch._elastic.change import MembershipChange
from gradsync.torch._elastic.membership import Membership
from gradsync.torch._main_grad import MasterWeights
from gradsync.torch._parallel import DistributedDataParallel
from gradsync.torch._report import BucketReport, StepReport
from gradsync.torch._sharded.optimizer import ShardedOptimizer

__all__ = [
    "BucketReport",
    "DistributedDataParallel",
    "MasterWeights",
    "Membership",
    "MembershipChange",
    "ShardedOptimizer",
    "StepReport",
]
