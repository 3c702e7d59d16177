"""Megatron's DDP wrapper, adapted so that its collectives can overlap with our passes."""

from collections.abc import Callable, Iterable
from typing import Any

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from torch import Tensor, nn

from rocm_rl.config.settings import LayerSettings


class DataParallel(DistributedDataParallel):
    """Holds a model's weights and gradients in buckets, which the data-parallel ranks exchange."""

    def __init__(self, model: Any, settings: LayerSettings) -> None:
        ddp_config = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=settings.accumulate_allreduce_grads_in_fp32,
            overlap_grad_reduce=settings.overlap_grad_reduce,
            overlap_param_gather=settings.overlap_param_gather,
            bucket_size=settings.ddp_bucket_size,
        )
        super().__init__(model.config, ddp_config, model)
        if settings.overlap_param_gather:
            self._wait_for_weights_by_layer()

    def _make_backward_post_hook(self, param: Tensor) -> Callable[..., None]:
        """Accept a gradient that is in its buffer already, as our output head leaves it."""
        megatron_hook = super()._make_backward_post_hook(param)

        def hook(*unused: Any) -> None:
            if param.grad is not None:
                megatron_hook()
            elif self.ddp_config.overlap_grad_reduce:
                self.param_to_bucket_group[param].register_grad_ready(param)

        return hook

    def start_weight_gather(self) -> None:
        """Under --overlap-param-gather, begin to gather the weights, the first layer's first."""
        if not self.ddp_config.overlap_param_gather:
            return
        for bucket_group in self._bucket_groups_of(self.module.parameters()):
            bucket_group.start_param_sync()

    def wait_for_weights(self) -> None:
        """Finish the gather of all weights, if one is under way."""
        _finish_gathers(self.bucket_groups + self.expert_parallel_bucket_groups)

    def _bucket_groups_of(self, parameters: Iterable[Tensor]) -> list[Any]:
        groups = [self.param_to_bucket_group[param] for param in parameters if param.requires_grad]
        return list(dict.fromkeys(groups))

    def _wait_for_weights_by_layer(self) -> None:
        """Replace Megatron's hooks, with which a module waits for its own weights when called.

        Our fused kernels, head and adapters read the weights of modules that are never called.
        """
        self.disable_forward_pre_hook(param_sync=False)
        model = self.module
        for layer in model.decoder.layers:
            self._wait_before(layer, layer.parameters())
        if hasattr(model, "embedding"):
            self._wait_before(model.embedding, model.embedding.parameters())
        if hasattr(model, "adapters"):
            self._wait_before(model, model.adapters.parameters())
        if model.post_process:  # the head and the MTP layer run after the final norm
            self._wait_before(model.decoder.final_layernorm, model.parameters())

    def _wait_before(self, module: nn.Module, parameters: Iterable[Tensor]) -> None:
        bucket_groups = self._bucket_groups_of(parameters)
        module.register_forward_pre_hook(lambda *unused: _finish_gathers(bucket_groups))


def _finish_gathers(bucket_groups: list[Any]) -> None:
    for bucket_group in bucket_groups:
        if bucket_group.param_gather_handle is not None:
            bucket_group.start_param_sync(force_sync=True)  # with a handle, this only waits
