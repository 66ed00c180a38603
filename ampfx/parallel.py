"""apex's DistributedDataParallel and SyncBatchNorm, as adapters over torch's."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from ampfx._errors import ArgumentError, UsageError
from ampfx._lacking import lacking
from ampfx._torch.dynamo import never_captured
from ampfx._torch.modules import BatchNorm
from ampfx._torch.tensors import tree_map
from ampfx.amp._optimizers import LARC
from ampfx.model._attach import attach, detach
from ampfx.model._model_state import ModuleState, state_of
from ampfx.optim._ranks import is_distributed

__all__ = ["LARC", "DistributedDataParallel", "SyncBatchNorm", "convert_syncbn_model"]
__getattr__ = lacking("parallel")


def _average_in_fp32(group: Any, bucket):  # type: ignore[no-untyped-def]  # torch refuses annotations that are strings.
    buffer = bucket.buffer()
    work = dist.all_reduce(buffer.float() / dist.get_world_size(group), group=group, async_op=True)
    return work.get_future().then(lambda done: buffer.copy_(done.value()[0]))


class _ReachWeights(torch.autograd.Function):
    """A copy that seems to depend on some weights, and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


@never_captured
def _reach_all_weights(module: torch.nn.Module, args: Any, outputs: Any) -> Any:
    """torch's DDP reduces at once a weight that the outputs do not reach, and so would miss its later use."""
    weights = [param for param in module.parameters() if param.requires_grad]
    return tree_map(
        lambda each: _ReachWeights.apply(each, *weights) if getattr(each, "requires_grad", False) else each, outputs
    )


def _from_first_rank(param: torch.Tensor) -> torch.Tensor:
    dense = param.detach().contiguous()
    dist.broadcast(dense, 0)
    return dense


class DistributedDataParallel(torch.nn.parallel.DistributedDataParallel):
    """torch's DDP with apex's arguments, on the module's own device. As with apex's, buffers are not broadcast.

    `message_size` is a bucket's elements, and a step need not use every weight. `delay_allreduce` also allows weights
    that are used after the forward. The options that only tuned apex's streams and buffers are accepted, and change
    nothing.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        shared_param: object = None,
        allreduce_trigger_params: object = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: object = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: object = None,
        prof: bool = False,
    ) -> None:
        if not gradient_average:
            raise ArgumentError(
                "Gradients are averaged over the ranks, but got gradient_average=False. For their sum, multiply the "
                "loss by the number of ranks."
            )
        if not is_distributed():
            raise UsageError(
                "DistributedDataParallel needs a process group, but there is none. Call "
                "torch.distributed.init_process_group first."
            )
        megabytes = max(1, round(4 * message_size / 2**20))
        # Each rank keeps its own buffers. No argument says that in all versions of torch.
        super().__init__(module, init_sync=False, bucket_cap_mb=megabytes, find_unused_parameters=True)
        self.broadcast_buffers = False
        for param in module.parameters():
            param.detach().copy_(_from_first_rank(param))
        self.delay_allreduce = delay_allreduce
        if allreduce_always_fp32:
            self.register_comm_hook(self.process_group, _average_in_fp32)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not (self.delay_allreduce and torch.is_grad_enabled()):
            return super().forward(*args, **kwargs)
        with self.module.register_forward_hook(_reach_all_weights):
            return super().forward(*args, **kwargs)

    def enable_allreduce(self) -> None:
        """From the next forward on."""
        self.require_backward_grad_sync = True

    def disable_allreduce(self) -> None:
        """From the next forward on."""
        self.require_backward_grad_sync = False


class SyncBatchNorm(BatchNorm):
    """Batchnorm over the batches of all ranks. On a GPU it is torch's; unlike that, it also runs on a CPU."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group, self.channel_last, self.fuse_relu = process_group, channel_last, fuse_relu

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.ndim < 2:
            raise ArgumentError(f"SyncBatchNorm needs a batch and channels, but got {input.ndim} dimensions. Add them.")

    _check_non_zero_input_channels = _check_input_dim

    def forward(self, input: torch.Tensor, z: torch.Tensor | None = None) -> torch.Tensor:
        """`z` is added before the ReLU. With `channel_last`, channels are the last dimension."""
        x = input.movedim(-1, 1) if self.channel_last else input
        if not (self.training and is_distributed() and dist.get_world_size(self.process_group) > 1):
            out = super().forward(x)
        elif x.is_cuda:
            out = torch.nn.SyncBatchNorm.forward(self, x)  # type: ignore[arg-type]
        else:
            out = self._over_ranks(x)
        out = out.movedim(1, -1) if self.channel_last else out
        out = out if z is None else out + z
        return out.relu() if self.fuse_relu else out

    @torch.compiler.disable
    def _over_ranks(self, x: torch.Tensor) -> torch.Tensor:
        self._check_input_dim(x)
        rows = x.movedim(1, -1).double()  # In which the mean square less the squared mean loses nothing.
        flat = rows.reshape(-1, self.num_features)
        sums = torch.stack([flat.sum(0), flat.square().sum(0), flat.new_full(flat.shape[1:], len(flat))])
        total, squares, count = _SumOverRanks.apply(sums, self.process_group)
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            with torch.no_grad():
                seen = self.num_batches_tracked.add_(1)
                rate = 1 / float(seen) if self.momentum is None else self.momentum
                for running, now in ((self.running_mean, mean), (self.running_var, variance * count / (count - 1))):
                    running.copy_(running.double().lerp(now, rate))
        out = (rows - mean) * (variance + self.eps).rsqrt()
        return (out * self.weight + self.bias if self.affine else out).movedim(-1, 1).to(x.dtype).contiguous()  # type: ignore[no-any-return]


class _SumOverRanks(torch.autograd.Function):
    """A differentiable all-reduce."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None


def convert_syncbn_model(
    module: torch.nn.Module, process_group: Any = None, channel_last: bool = False
) -> torch.nn.Module:
    """The module with each batchnorm replaced by a `SyncBatchNorm` that has the same parameters and buffers."""
    if not isinstance(module, BatchNorm):
        for name, child in module.named_children():
            module.add_module(name, convert_syncbn_model(child, process_group, channel_last))
        return module
    options = module.eps, module.momentum, module.affine, module.track_running_stats
    synced = SyncBatchNorm(module.num_features, *options, process_group, channel_last).train(module.training)
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(synced, name, getattr(module, name))
    state = state_of(module)
    if state is not None:  # The model is transformed already.
        attach(ModuleState(synced, state.model, state.fp32_reason, state.is_root))
        detach(state)
    return synced
