"""A real Megatron model, built through Megatron-Bridge.

On a GPU it trains. On a CPU the modules, mappings and collectives are real, and so are Transformer Engine's
tensors, but they are filled by the oracle's quantizer and a step is only a load of other weights.
"""

import importlib
import os
from unittest import mock

import torch
import torch.distributed as dist

from tests.support import oracle, oracle_formats
from tests.support.stack.processes import GPU

SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}


def pretend_gpu():
    """Enough of one for Transformer Engine's modules to be constructed."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.get_device_properties = lambda *_: mock.Mock(major=9, minor=0)
    torch.cuda.Stream = mock.Mock
    # These are needed for a forward pass only. The Megatron-Core of verl's tests has them in one module.
    is_one_module = not hasattr(importlib.import_module("megatron.core.ssm.gated_delta_net"), "common")
    for name in ("HAVE_FLA",) if is_one_module else ("common.HAVE_FLA", "gdn.chunk_gated_delta_rule"):
        mock.patch(f"megatron.core.ssm.gated_delta_net.{name}").start()
    mock.patch.multiple("megatron.core.ssm.mamba_mixer", HAVE_MAMBA_SSM=True, ExtendedRMSNorm=_mamba_norm).start()
    mock.patch("megatron.core.models.common.embeddings.YarnRotaryEmbedding._set_cos_sin_cache").start()
    mock.patch("megatron.core.tensor_parallel.random.CudaRNGStatesTracker.fork").start()  # nothing is initialized
    torch.nn.Module.cuda = lambda module, *_: module
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor


def _mamba_norm(size, dtype, **_):
    """A norm with the same weight as that of Mamba's GPU package."""
    return torch.nn.RMSNorm(size, dtype=dtype)


class CudaMeansCpu(torch.overrides.TorchFunctionMode):
    """For modules that make a tensor with `device="cuda"`."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return function(*arguments, **options)


def blockwise_tensor(weight, **quantizer_options):
    """Transformer Engine's tensor for `weight`, with NaN in the padding of its scales."""
    import transformer_engine_torch as tex
    from transformer_engine.pytorch.tensor.float8_blockwise_tensor import Float8BlockQuantizer

    options = {"fp8_dtype": tex.DType.kFloat8E4M3, "rowwise": True, "columnwise": False} | quantizer_options
    tensor = Float8BlockQuantizer(**options).make_empty(weight.shape, dtype=torch.bfloat16, device=weight.device)
    if tensor._is_2D_scaled:
        fill_blockwise(tensor, weight)
    return tensor


def fill_blockwise(tensor, weight):
    data, scales = oracle.quantize(weight)
    tensor._rowwise_data.copy_(data.view(torch.uint8))
    tensor._rowwise_scale_inv.fill_(torch.nan)[:, : scales.shape[1]] = scales


def tensor_in(format, weight, amax=None):
    """Transformer Engine's tensor for `weight` in another format, filled by the oracle, with NaN in any padding."""
    import transformer_engine_torch as tex
    from transformer_engine.pytorch import tensor as te

    e4m3 = tex.DType.kFloat8E4M3
    on_a_gpu_only = dict.fromkeys(("get_rht_matrix", "get_random_sign_mask_for_rht"), mock.DEFAULT)
    with mock.patch.multiple("transformer_engine.pytorch.tensor.nvfp4_tensor", **on_a_gpu_only):
        quantizer = {
            "fp8-tensor": lambda: te.Float8Quantizer(torch.ones(1), torch.ones(1), e4m3),
            "mxfp8": lambda: te.MXFP8Quantizer(e4m3),
            "nvfp4": te.NVFP4Quantizer,
        }[format]()
        tensor = quantizer.make_empty(weight.shape, dtype=torch.bfloat16, device="cpu")
    data, scales, *_ = oracle_formats.quantize(format, weight, amax)
    if format == "fp8-tensor":
        tensor._data.copy_(data.view(torch.uint8))
        tensor._scale_inv.copy_(scales[0])
        return tensor
    tensor._rowwise_data.copy_(data.view(torch.uint8))
    tensor._rowwise_scale_inv.fill_(0xFF)[: len(scales), : scales.shape[1]] = scales.view(torch.uint8)
    if format == "nvfp4":
        tensor._amax_rowwise.fill_(weight.detach().abs().max() if amax is None else amax)
    return tensor


class Trainer:
    def __init__(self, folder, *, fp8=True, ddp=None, lr=5e-3, load=True, **settings):
        """`settings` are parallel sizes, or fields of the provider. On the CPU, `load=False` leaves it unfilled."""
        os.environ.update(TORCHDYNAMO_DISABLE="1", NVTE_TORCH_COMPILE="0", CUDA_DEVICE_MAX_CONNECTIONS="1")
        import transformer_engine.pytorch  # noqa: F401
        from megatron.bridge import AutoBridge
        from megatron.core import parallel_state
        from megatron.core.transformer.enums import AttnBackend

        sizes = {SIZES[key]: settings.pop(key) for key in SIZES if key in settings}
        sizes.setdefault(SIZES["etp"], sizes.get(SIZES["tp"], 1))
        torch.cuda.set_device(0) if GPU else pretend_gpu()
        if not dist.is_initialized():
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            dist.init_process_group("nccl" if GPU else "gloo", os.environ["RENDEZVOUS"], rank=rank, world_size=size)
            parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
        self.bridge, self.fp8 = AutoBridge.from_hf_pretrained(str(folder)), fp8
        provider = self.bridge.to_megatron_provider(load_weights=False)
        fields = {"attention_backend": AttnBackend.unfused, "sequence_parallel": sizes.get(SIZES["tp"], 1) > 1}
        fields |= dict.fromkeys(("gradient_accumulation_fusion", "masked_softmax_fusion", "apply_rope_fusion"), False)
        fields |= dict.fromkeys(("cross_entropy_loss_fusion", "moe_permute_fusion"), False)
        fields |= {"pipeline_dtype": torch.bfloat16, "overlap_p2p_comm": False, "batch_p2p_comm": False}
        if provider.moe_token_dispatcher_type == "flex":  # its kernels are not installed
            fields["moe_token_dispatcher_type"] = "alltoall"
        if GPU:
            fields |= {"fp8": "e4m3", "fp8_recipe": "blockwise", "fp8_param": fp8}
        else:
            fields |= {"use_cpu_initialization": True, "perform_initialization": False}
        for key, value in (fields | sizes | settings).items():
            setattr(provider, key, value)
        provider.finalize()
        self.provider = provider
        if GPU:
            self._build_on_gpu(ddp or {}, lr)
            return
        self._build_on_cpu()
        if load:
            self.load(folder)

    def _build_on_gpu(self, ddp, lr):
        from megatron.core.distributed import DistributedDataParallelConfig
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

        from fp8sync.adapters.megatron import load_hf_weights

        torch.manual_seed(0)
        model_parallel_cuda_manual_seed(0)
        ddp = {"use_distributed_optimizer": True, "fp8_param_gather": self.fp8, "grad_reduce_in_fp32": True} | ddp
        self.model = self.provider.provide_distributed_model(ddp_config=DistributedDataParallelConfig(**ddp))
        config = OptimizerConfig(
            lr=lr, min_lr=0.0, weight_decay=0.0, bf16=True, params_dtype=torch.bfloat16,
            fp8_recipe=self.provider.fp8_recipe, use_distributed_optimizer=True,
            overlap_param_gather=ddp.get("overlap_param_gather", False),
        )  # fmt: skip
        self.optimizer = get_megatron_optimizer(config, self.model, use_gloo_process_groups=False)
        load_hf_weights(self.bridge, self.model, self.optimizer)

    def _build_on_cpu(self):
        with mock.patch("torch.cuda.is_available", lambda: True), mock.patch("torch.cuda._lazy_init"), CudaMeansCpu():
            self.model = self.provider.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)
        self._quantized = {}

    def _fp8_slots(self):
        from transformer_engine.pytorch.module.base import TransformerEngineBaseModule

        for name, module in (item for chunk in self.model for item in chunk.named_modules()):
            wanted = self.fp8(name) if callable(self.fp8) else self.fp8
            if wanted and isinstance(module, TransformerEngineBaseModule) and "eh_proj" not in name:
                yield from ((module, key) for key in list(module._parameters) if key.startswith("weight"))

    def load(self, folder):
        """On the CPU: other values in the same storage."""
        for module, key in self._fp8_slots():
            module._parameters[key] = torch.nn.Parameter(
                torch.empty(module._parameters[key].shape, dtype=torch.bfloat16)
            )
        self.bridge.load_hf_weights(self.model, folder)
        self._interleave()
        for module, key in self._fp8_slots():
            weight = module._parameters[key]
            tensor = self._quantized.setdefault((module, key), blockwise_tensor(weight))
            fill_blockwise(tensor, weight)
            module._parameters[key] = tensor

    def store_as(self, format, amax=None):
        """On the CPU, after a load with `fp8=False`: quantize each linear layer's shard on its own, or with `amax`."""
        self.fp8 = True
        for module, key in self._fp8_slots():
            module._parameters[key] = tensor_in(format, module._parameters[key], amax)

    def _interleave(self):
        """Moves each gate and up row to where Megatron's forward pass looks for it."""
        from megatron.core.transformer.moe.experts import TEGroupedMLP

        sizes = {
            ".experts.linear_fc1.": self.provider.moe_mlp_glu_interleave_size,
            ".shared_experts.linear_fc1.": getattr(self.provider, "moe_shared_expert_glu_interleave_size", None),
        }
        for name, parameter in (item for chunk in self.model for item in chunk.named_parameters()):
            for mark, size in sizes.items():
                if size and mark in name:
                    rows_read = TEGroupedMLP._remove_glu_interleaving(torch.arange(len(parameter)), size)
                    parameter.data[rows_read] = parameter.data.clone()

    def step(self):
        if not GPU:
            return self._perturb()
        from megatron.core import parallel_state
        from megatron.core.distributed import finalize_model_grads
        from megatron.core.pipeline_parallel import get_forward_backward_func

        self._steps = getattr(self, "_steps", 0) + 1
        generator = torch.Generator().manual_seed(self._steps * 100 + parallel_state.get_data_parallel_rank())
        tokens, positions = (
            torch.randint(500, (4, 129), generator=generator).cuda(),
            torch.arange(128).repeat(4, 1).cuda(),
        )

        def forward(_, chunk):
            output = chunk(tokens[:, :-1].contiguous(), positions, None, labels=tokens[:, 1:].contiguous())
            return output, lambda losses: (losses.float().mean(), {})

        for chunk in self.model:
            chunk.config.finalize_model_grads_func = finalize_model_grads
            chunk.train()
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward, data_iterator=None, model=self.model, num_microbatches=1, seq_length=128,
            micro_batch_size=4, forward_only=False,
        )  # fmt: skip
        assert self.optimizer.step()[0]

    def _perturb(self):
        for tensor in self._quantized.values():
            tensor._rowwise_data.bitwise_xor_(0x80)
            tensor._rowwise_scale_inv.mul_(0.5)
        for module, key in self._fp8_slots():
            if hasattr(tensor := module._parameters[key], "_scale_inv"):  # per-tensor FP8
                tensor._data.bitwise_xor_(0x80)
                tensor._scale_inv.mul_(1.25)

    def export(self, dtype="fp8"):
        """Megatron-Bridge's own export. Collective."""
        self.bridge.export_weight_dtype = dtype
        for chunk in self.model if GPU else ():
            chunk.start_param_sync(force_sync=True)
        config = self.model[0].config
        with torch.no_grad(), mock.patch.multiple(config, fp8="e4m3", fp8_recipe="blockwise", fp8_param=True):
            return {
                name: t.to("cpu", copy=True)
                for name, t in self.bridge.export_hf_weights(self.model, show_progress=False)
            }
