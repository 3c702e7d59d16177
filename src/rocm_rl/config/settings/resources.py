"""The flags of a job's layout: its parallelism, its GPUs, and what is offloaded."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rocm_rl.config.settings.section import Section, flag

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings


class ParallelSettings(Section):
    """How the trainer splits the model across GPUs."""

    tensor_model_parallel_size: PositiveInt = flag(
        1,
        "tensor parallelism (TP). It must divide the heads, KV heads, MLP width and vocabulary",
    )
    pipeline_model_parallel_size: PositiveInt = flag(1, "pipeline parallelism (PP): its stages")
    decoder_last_pipeline_num_layers: PositiveInt | None = flag(
        None, "layers on the last pipeline stage, if the stages cannot all have the same number"
    )
    num_virtual_stages_per_pipeline_rank: PositiveInt | None = flag(
        None,
        "split each stage's layers into this many interleaved chunks, which shortens the "
        "pipeline's bubble",
    )
    num_layers_per_virtual_pipeline_stage: PositiveInt | None = flag(
        None, "the same, as the layers in a chunk. Needs --pipeline-model-parallel-size"
    )
    context_parallel_size: PositiveInt = flag(
        1, "context parallelism (CP): the ranks that split each sequence"
    )
    expert_model_parallel_size: PositiveInt = flag(
        1, "expert parallelism (EP). It must divide the number of experts"
    )
    expert_tensor_parallel_size: PositiveInt | None = flag(
        None, "tensor parallelism within each expert (default: --tensor-model-parallel-size)"
    )
    sequence_parallel: bool = flag(
        False,
        "shard norm activations along the sequence. "
        "Required under TP for a model with experts or latent attention",
    )

    @property
    def virtual_stages(self) -> int:
        """Return how many chunks of the model a rank holds."""
        return self.num_virtual_stages_per_pipeline_rank or 1

    @property
    def megatron_virtual_stages(self) -> int | None:
        """Return the same as Megatron takes it: None without interleaving."""
        return self.virtual_stages if self.virtual_stages > 1 else None

    @property
    def model_ranks(self) -> int:
        """Return how many ranks work on one sample together: TP x PP x CP."""
        return (
            self.tensor_model_parallel_size
            * self.pipeline_model_parallel_size
            * self.context_parallel_size
        )

    @property
    def expert_tp_size(self) -> int:
        """Return the tensor-parallel size within an expert."""
        return self.expert_tensor_parallel_size or self.tensor_model_parallel_size

    @property
    def expert_ranks(self) -> int:
        """Return how many ranks hold one copy of the experts: EP x expert TP x PP."""
        return (
            self.expert_model_parallel_size
            * self.expert_tp_size
            * self.pipeline_model_parallel_size
        )


class ResourceSettings(Section):
    """Which GPUs the trainer and the engines get, how they share them, and the time limits."""

    layout_search: bool = flag(
        True,
        "choose the GPU counts, parallel sizes and optimizer offloading that no flag gives, for "
        "the shortest step on the free GPUs. When off, as on a CPU and in suites and launchers, "
        "each has its stated default",
    )
    ray_address: str | None = flag(
        None, "join this Ray cluster, HOST:PORT or auto, instead of starting a private one"
    )
    num_gpus_per_node: PositiveInt | None = flag(
        None, "GPUs on each node of the Ray cluster (default: as many as this host has)"
    )
    actor_num_nodes: Annotated[int, Field(ge=1, le=4096)] = flag(
        1, "the trainer's nodes. To run on more than one, give --ray-address"
    )
    actor_num_gpus_per_node: PositiveInt | None = flag(
        None, "the trainer's GPUs on each node (default: enough for one copy of the model)"
    )
    start_timeout: PositiveFloat = flag(
        3600, "seconds without progress after which the start counts as hung"
    )
    phase_timeout: PositiveFloat = flag(
        1800, "seconds without progress after which a later phase, or one reward, counts as hung"
    )
    max_restarts: NonNegativeInt | None = flag(
        None, "limit on the restarts of engines, and of the trainer (default: 3; 0 with --ci-test)"
    )
    rollout_num_gpus: PositiveInt | None = flag(
        None, "GPUs of all engines together (default: one engine; the trainer's with --colocate)"
    )
    rollout_num_gpus_per_engine: PositiveInt = flag(
        1, "tensor-parallel size of one engine. Above a node's GPUs, an engine spans nodes"
    )
    resource: dict[str, tuple[NonNegativeInt, NonNegativeInt]] = flag(
        {}, "JSON, as in Relax: each role's [replicas, GPUs]"
    )
    colocate: bool = flag(False, "the trainer and the engines take turns on the same GPUs")
    offload_train: bool | None = flag(
        None,
        "with --colocate, offload the trainer while the engines generate "
        "(default: on, unless both roles fit)",
    )
    offload_train_target: Literal["cpu", "disk"] = flag(
        "cpu", "offload the trainer to host memory, or to files under --offload-train-disk-dir"
    )
    offload_train_disk_dir: str | None = flag(
        None, "folder on each node for offloaded weights and optimizer state"
    )
    offload_train_disk_chunk_mb: PositiveInt = flag(
        256, "MiB that move to or from --offload-train-disk-dir at once"
    )
    train_memory_margin_bytes: NonNegativeInt = flag(
        0, "GPU memory that the plan leaves free beside the trainer"
    )
    offload_rollout: bool | None = flag(
        None,
        "with --colocate, release the engines' memory while the trainer runs. "
        "On a GPU it needs SGLang and torch_memory_saver "
        "(default: on where they are installed, unless both roles fit)",
    )
    rematerialize_param_from_master_weight: bool = flag(
        False,
        "with --colocate, rebuild offloaded weights from the master weights, and keep no host copy",
    )
    update_weight_buffer_size: PositiveInt = flag(
        512 << 20,
        "bytes in a bucket of a weight update "
        "(default: nearly 2 GiB if there is room, else 512 MiB)",
    )

    def find_problems(self, job: "Settings") -> Iterator[str]:
        if job.uses_offload_folder and not self.offload_train_disk_dir:
            yield (
                "--offload-train-target disk and --stream-optimizer-state-to-disk "
                "need --offload-train-disk-dir."
            )
        if self.actor_num_nodes > 1 and not self.ray_address:
            yield (
                "--actor-num-nodes above 1 needs a Ray cluster to join: give --ray-address. "
                "To only plan, name all the GPUs, as in --target mi355x:32."
            )
