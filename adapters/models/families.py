"""The one table of model families: the names and shapes of their tensors, with no need of transformers."""

from collections.abc import Callable, Sequence

from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.obstacles import NEVER_QUANTIZED, misfit
from fp8sync.adapters.models.sharding import Band, Model, Parameter, Sharder, Weight, in_sections
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BF16, FP8, FP32, MXFP8, Format, TensorSpec

TRAINED_IN = (FP8, MXFP8)  # a trainer's parameters are taken to be in these, and to be BF16 for other formats


def describe(config: ModelConfig) -> Model:
    """The model as a trainer holds it whose parameters are in the config's formats, by default blockwise FP8.

    Multi-token-prediction layers and vision towers are left out, as the engine's main model leaves them out.
    """
    if not knows(config):
        raise InputError(f"unknown model family {config.model_type or None!r}; the known ones are {', '.join(KNOWN)}")
    config.require_modest_sizes()
    return _Builder(config, _ALIASES.get(config.model_type, config.model_type)).model()


def knows(config: ModelConfig) -> bool:
    return config.model_type in KNOWN


_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "glm4_moe", "deepseek_v3")
_ALIASES = {"mistral": "llama", "kimi_k2": "deepseek_v3", "qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3_moe"}
KNOWN = sorted((*_FAMILIES, *_ALIASES))


def _interleaved(weight: int, widths: Sequence[int], groups: int) -> list[list[Band]]:
    """The sections of a weight that holds, for one group after another, `widths[i]` rows of each section `i`."""
    group_rows = sum(widths)
    sections = []
    for index, width in enumerate(widths):
        starts = range(sum(widths[:index]), groups * group_rows, group_rows)
        sections.append([Band(weight, start, start + width) for start in starts])
    return sections


def _gated_query_groups(heads: int, groups: int, size: int) -> list[Band]:
    """The rows of Megatron's fused QKV where an output gate follows each head's query.

    For each key-value head, it has the queries, then their gates, then the key and the value.
    """
    query, key, value = range(3)
    heads_per_group = heads // groups
    bands = []
    for group in range(groups):
        for is_gate in range(2):
            for head in range(group * heads_per_group, (group + 1) * heads_per_group):
                start = (2 * head + is_gate) * size
                bands.append(Band(query, start, start + size))
        bands.append(Band(key, group * size, (group + 1) * size))
        bands.append(Band(value, group * size, (group + 1) * size))
    return bands


class _Builder:
    """Lists a model's tensors, layer by layer. Names are given relative to `prefix`."""

    def __init__(self, config: ModelConfig, family: str) -> None:
        self.config = config
        self.family = family
        self.count = config.count
        self.hidden = self.count("hidden_size")
        self.heads = self.count("num_attention_heads")
        self.specs: list[TensorSpec] = []
        self.own_cuts: list[Parameter] = []  # Qwen3-Next's, which do not follow from the names
        self.unfit: dict[str, str] = {}

        # Where the tensors that are added next belong.
        self.layer = 0
        self.prefix = ""

    def model(self) -> Model:
        layers = self.count("num_hidden_layers")
        tied = self.config.flag("tie_word_embeddings")
        is_moe = self.family not in ("llama", "qwen2", "qwen3")
        experts = self.count("num_experts", "n_routed_experts", "num_local_experts", least=0) if is_moe else 0
        vocabulary = self.count("vocab_size")
        root = "model.language_model" if "_vl" in self.config.model_type else "model"
        self.plain(f"{root}.embed_tokens.weight", vocabulary, self.hidden)
        for layer in range(layers):
            self.layer = layer
            self.prefix = f"{root}.layers.{layer}."
            self.decoder_layer(experts)
        self.prefix = ""
        self.plain(f"{root}.norm.weight", self.hidden)
        if not tied:
            self.plain("lm_head.weight", vocabulary, self.hidden)
        parameters = Sharder(self.specs, self.config, self.own_cuts).parameters()
        return Model(parameters, layers, experts, tied, unfit=self.unfit)

    def decoder_layer(self, experts: int) -> None:
        self.plain("input_layernorm.weight", self.hidden)
        self.plain("post_attention_layernorm.weight", self.hidden)
        if self.family == "deepseek_v3":
            self.latent_attention()
        elif self.family == "qwen3_next" and self.is_linear_attention():
            self.delta_net()
        else:
            self.attention()
        if experts and self.is_sparse():
            self.experts(experts)
        else:
            self.mlp("mlp", self.count("intermediate_size"), bias=self.config.flag("mlp_bias"))

    def plain(self, name: str, *shape: int, format: Format = BF16) -> TensorSpec:
        self.specs.append(TensorSpec(self.prefix + name, shape, format))
        return self.specs[-1]

    def linear(self, module: str, rows: int, cols: int, *, bias: bool = False) -> TensorSpec:
        name = self.prefix + module
        format = self.config.format_of(name, is_expert=".experts." in module)
        if format and format not in TRAINED_IN and NEVER_QUANTIZED.search(name):
            format = None
        if format and (reason := misfit(name, (rows, cols), format)):
            self.unfit[f"{name}.weight"] = reason
            format = None
        weight = self.plain(f"{module}.weight", rows, cols, format=format or BF16)
        if bias:
            self.plain(f"{module}.bias", rows)
        return weight

    def cut_by_rows(self, *weights: Weight, bands: Callable[[int], list[Band]] | None = None) -> None:
        self.own_cuts.append(Parameter(weights, "rows", self.layer, bands))

    def attention(self) -> None:
        heads = self.heads
        groups = self.count("num_key_value_heads", default=heads)
        if heads % groups:
            raise InputError(f"{heads} attention heads cannot be shared among {groups} key-value heads")
        size = self.count("head_dim", default=self.hidden // heads)
        is_gated = self.family == "qwen3_next"
        bias = self.family == "qwen2" or self.config.flag("attention_bias")
        query = self.linear("self_attn.q_proj", heads * size * (1 + is_gated), self.hidden, bias=bias)
        others = [self.linear(f"self_attn.{part}_proj", groups * size, self.hidden, bias=bias) for part in "kv"]
        if is_gated:
            bands = _gated_query_groups(heads, groups, size)
            shared = (Weight(spec, groups, shared_heads=True) for spec in others)
            self.cut_by_rows(Weight(query, heads), *shared, bands=lambda tp: bands)
        self.linear("self_attn.o_proj", self.hidden, heads * size, bias=bias and self.family == "llama")
        if self.family.startswith("qwen3") or self.config.flag("use_qk_norm"):
            self.plain("self_attn.q_norm.weight", size)
            self.plain("self_attn.k_norm.weight", size)

    def latent_attention(self) -> None:
        """DeepSeek's attention, whose keys and values, and perhaps queries, come through a low-rank projection."""
        rank = self.count("kv_lora_rank")
        value = self.count("v_head_dim")
        plain = self.count("qk_nope_head_dim")
        rotary = self.count("qk_rope_head_dim")
        if query_rank := self.count("q_lora_rank", default=0, least=0):
            self.linear("self_attn.q_a_proj", query_rank, self.hidden)
            self.plain("self_attn.q_a_layernorm.weight", query_rank)
        module = "self_attn.q_b_proj" if query_rank else "self_attn.q_proj"
        self.linear(module, self.heads * (plain + rotary), query_rank or self.hidden)
        self.linear("self_attn.kv_a_proj_with_mqa", rank + rotary, self.hidden)
        self.plain("self_attn.kv_a_layernorm.weight", rank)
        self.linear("self_attn.kv_b_proj", self.heads * (plain + value), rank)
        self.linear("self_attn.o_proj", self.hidden, self.heads * value)

    def is_linear_attention(self) -> bool:
        kinds = self.config.get("layer_types")
        if isinstance(kinds, list) and len(kinds) > self.layer:
            return kinds[self.layer] == "linear_attention"
        return (self.layer + 1) % self.count("full_attention_interval", default=4) != 0

    def delta_net(self) -> None:
        """Qwen3-Next's linear attention, in which each key head serves a group of value heads."""
        groups = self.count("linear_num_key_heads")
        heads = self.count("linear_num_value_heads")
        key_size = self.count("linear_key_head_dim")
        value_size = self.count("linear_value_head_dim")
        heads_per_group = heads // groups

        # Hugging Face interleaves q, k, v and z, and b and a, by group. Megatron keeps each of the six together.
        qkvz = self.linear("linear_attn.in_proj_qkvz", 2 * (groups * key_size + heads * value_size), self.hidden)
        ba = self.linear("linear_attn.in_proj_ba", 2 * heads, self.hidden)
        group_values = heads_per_group * value_size
        sections = _interleaved(0, (key_size, key_size, group_values, group_values), groups)
        sections += _interleaved(1, (heads_per_group, heads_per_group), groups)
        self.cut_by_rows(Weight(qkvz, groups), Weight(ba, groups), bands=in_sections(sections))

        channels = groups * key_size, groups * key_size, heads * value_size  # of q, k and v, end to end
        conv = self.plain("linear_attn.conv1d.weight", sum(channels), 1, self.count("linear_conv_kernel_dim"))
        self.cut_by_rows(Weight(conv, groups, sections=channels), bands=in_sections(_interleaved(0, channels, 1)))
        for name in ("A_log", "dt_bias"):
            self.cut_by_rows(Weight(self.plain(f"linear_attn.{name}", heads), heads))
        self.plain("linear_attn.norm.weight", value_size)
        output = self.linear("linear_attn.out_proj", self.hidden, heads * value_size)
        self.own_cuts.append(Parameter((Weight(output, heads),), "cols", self.layer))

    def is_sparse(self) -> bool:
        """Whether this layer of a mixture-of-experts model has experts."""
        if self.family.startswith("qwen3"):
            dense = self.config.get("mlp_only_layers", [])
            if isinstance(dense, list) and self.layer in dense:
                return False
            return (self.layer + 1) % self.count("decoder_sparse_step", default=1) == 0
        first = self.count("first_k_dense_replace", default=0, least=0)
        return self.layer >= first and self.layer % self.count("moe_layer_freq", default=1) == 0

    def mlp(self, module: str, width: int, *, bias: bool = False) -> None:
        self.linear(f"{module}.gate_proj", width, self.hidden, bias=bias)
        self.linear(f"{module}.up_proj", width, self.hidden, bias=bias)
        self.linear(f"{module}.down_proj", self.hidden, width, bias=bias)

    def experts(self, experts: int) -> None:
        width = self.count("moe_intermediate_size")
        self.plain("mlp.gate.weight", experts, self.hidden)
        for expert in range(experts):
            self.mlp(f"mlp.experts.{expert}", width)
        if self.family == "qwen3_next":
            self.mlp("mlp.shared_expert", self.count("shared_expert_intermediate_size"))
            self.plain("mlp.shared_expert_gate.weight", 1, self.hidden)
        elif self.family != "qwen3_moe":
            self.plain("mlp.gate.e_score_correction_bias", experts, format=FP32)
            if shared := self.count("n_shared_experts", default=0, least=0):
                self.mlp("mlp.shared_experts", width * shared)
