"""The one table of model families: each Megatron parameter, and the Hugging Face tensors that it holds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Literal, NamedTuple

from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.obstacles import NEVER_QUANTIZED, misfit
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BF16, FP8, FP32, MXFP8, Format, TensorSpec

Split = Literal["rows", "cols", "vocabulary", "whole"]
LAST = -1  # as a layer: after the last one
TRAINED_IN = (FP8, MXFP8)  # a trainer's parameters are taken to be in these, and to be BF16 for other formats


class Weight(NamedTuple):
    """A tensor, and how vLLM cuts it: each section into equal parts that keep its `heads` whole."""

    spec: TensorSpec
    heads: int | None = None
    shared_heads: bool = False  # with more ranks than heads, each head goes to several
    sections: tuple[int, ...] = ()


class Band(NamedTuple):
    """A range of one weight's rows, or of its columns if the parameter is split by those."""

    weight: int  # an index into Parameter.weights
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Parameter:
    """One of Megatron's parameters, and the weights that are fused in it.

    `bands(tp)` lists the rows of all tensor-parallel shards, end to end, if they are not simply one weight's.
    """

    weights: tuple[Weight, ...]
    split: Split
    layer: int
    bands: Callable[[int], list[Band]] | None = None
    expert: int | None = None


class Model(NamedTuple):
    """A model's parameters, of which the first is the embedding. `assumptions` are for one outside the table."""

    parameters: list[Parameter]
    layers: int
    experts: int
    tied: bool
    assumptions: Sequence[str] = ()
    unfit: Mapping[str, str] = MappingProxyType({})  # why each of these is in BF16, and not in the format asked for

    @property
    def specs(self) -> list[TensorSpec]:
        return [weight.spec for parameter in self.parameters for weight in parameter.weights]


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


def in_sections(sections: list[list[Band]]) -> Callable[[int], list[Band]]:
    """The `bands` of a parameter of which each shard holds its part of every section in turn."""

    def bands(tp: int) -> list[Band]:
        return [band for rank in range(tp) for section in sections for band in cut(section, rank, tp)]

    return bands


def cut(bands: list[Band], rank: int, ranks: int) -> Iterator[Band]:
    """One of `ranks` equal parts of `bands`, which lie end to end."""
    size = sum(band.stop - band.start for band in bands) // ranks
    part_start = rank * size
    position = 0  # of the band, among all of them
    for weight, start, stop in bands:
        shift = start - position  # from such positions to the weight's own rows
        low = max(start, part_start + shift)
        high = min(stop, part_start + size + shift)
        if low < high:
            yield Band(weight, low, high)
        position += stop - start


def _interleaved(weight: int, widths: Sequence[int], groups: int) -> list[list[Band]]:
    """The sections of a weight that holds, for one group after another, `widths[i]` rows of each section `i`."""
    group_rows = sum(widths)
    sections = []
    for index, width in enumerate(widths):
        starts = range(sum(widths[:index]), groups * group_rows, group_rows)
        sections.append([Band(weight, start, start + width) for start in starts])
    return sections


def _by_query_group(heads: int, groups: int, size: int, copies: int) -> list[Band]:
    """The rows of Megatron's fused QKV: for each key-value head, its queries, then its key and its value.

    Each query head has `copies` runs of `size` rows. Megatron keeps a group's first runs before its second ones.
    """
    query, key, value = range(3)
    heads_per_group = heads // groups
    bands = []
    for group in range(groups):
        for copy in range(copies):
            for head in range(group * heads_per_group, (group + 1) * heads_per_group):
                start = (head * copies + copy) * size
                bands.append(Band(query, start, start + size))
        bands.append(Band(key, group * size, (group + 1) * size))
        bands.append(Band(value, group * size, (group + 1) * size))
    return bands


class _Builder:
    """Lists a model's parameters, layer by layer. Names are given relative to `prefix`."""

    def __init__(self, config: ModelConfig, family: str) -> None:
        self.config = config
        self.family = family
        self.count = config.count
        self.hidden = self.count("hidden_size")
        self.heads = self.count("num_attention_heads")
        self.root = "model.language_model" if "_vl" in config.model_type else "model"
        self.parameters: list[Parameter] = []
        self.unfit: dict[str, str] = {}
        # Where the parameters that are added next belong.
        self.layer = 0
        self.prefix = ""

    def model(self) -> Model:
        layers = self.count("num_hidden_layers")
        tied = self.config.flag("tie_word_embeddings")
        is_moe = self.family not in ("llama", "qwen2", "qwen3")
        experts = self.count("num_experts", "n_routed_experts", "num_local_experts", least=0) if is_moe else 0
        vocabulary = self.count("vocab_size")
        self.add("vocabulary", self.plain(f"{self.root}.embed_tokens.weight", vocabulary, self.hidden))
        for layer in range(layers):
            self.layer = layer
            self.prefix = f"{self.root}.layers.{layer}."
            self.decoder_layer(experts)
        self.layer = LAST
        self.prefix = ""
        self.norm(f"{self.root}.norm", self.hidden)
        if not tied:
            self.add("vocabulary", self.plain("lm_head.weight", vocabulary, self.hidden))
        return Model(self.parameters, layers, experts, tied, unfit=self.unfit)

    def decoder_layer(self, experts: int) -> None:
        self.norm("input_layernorm", self.hidden)
        self.norm("post_attention_layernorm", self.hidden)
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

    def add(self, split: Split, *weights: Weight, bands: Callable[[int], list[Band]] | None = None) -> None:
        self.parameters.append(Parameter(weights, split, self.layer, bands))

    def plain(self, name: str, *shape: int, format: Format = BF16, heads: int | None = None) -> Weight:
        return Weight(TensorSpec(self.prefix + name, shape, format), heads)

    def linear(self, module: str, rows: int, cols: int, heads: int | None = None) -> Weight:
        name = self.prefix + module
        format = self.config.format_of(name, is_expert=".experts." in module)
        if format and format not in TRAINED_IN and NEVER_QUANTIZED.search(name):
            format = None
        if format and (reason := misfit(name, (rows, cols), format)):
            self.unfit[f"{name}.weight"] = reason
            format = None
        return self.plain(f"{module}.weight", rows, cols, format=format or BF16, heads=heads)

    def norm(self, module: str, size: int) -> None:
        self.add("whole", self.plain(f"{module}.weight", size))

    def add_biases(self) -> None:
        """Add a bias for each weight of the last parameter."""
        last = self.parameters[-1]
        biases = []
        for weight in last.weights:
            name = weight.spec.name.removesuffix("weight") + "bias"
            biases.append(weight._replace(spec=TensorSpec(name, weight.spec.shape[:1], BF16)))
        # A bias has an element for each row, so a cut between columns leaves it whole.
        split = "whole" if last.split == "cols" else last.split
        self.parameters.append(replace(last, weights=tuple(biases), split=split))

    def attention(self) -> None:
        heads = self.heads
        groups = self.count("num_key_value_heads", default=heads)
        if heads % groups:
            raise InputError(f"{heads} attention heads cannot be shared among {groups} key-value heads")
        size = self.count("head_dim", default=self.hidden // heads)
        copies = 2 if self.family == "qwen3_next" else 1  # an output gate follows each head's query
        query = self.linear("self_attn.q_proj", heads * size * copies, self.hidden, heads)
        key = self.linear("self_attn.k_proj", groups * size, self.hidden, groups)._replace(shared_heads=True)
        value = self.linear("self_attn.v_proj", groups * size, self.hidden, groups)._replace(shared_heads=True)
        bands = _by_query_group(heads, groups, size, copies)
        self.add("rows", query, key, value, bands=lambda tp: bands)
        biased = self.family == "qwen2" or self.config.flag("attention_bias")
        if biased:
            self.add_biases()
        self.add("cols", self.linear("self_attn.o_proj", self.hidden, heads * size, heads))
        if biased and self.family == "llama":
            self.add_biases()
        if self.family.startswith("qwen3") or self.config.flag("use_qk_norm"):
            self.norm("self_attn.q_norm", size)
            self.norm("self_attn.k_norm", size)

    def latent_attention(self) -> None:
        """DeepSeek's attention, whose keys and values, and perhaps queries, come through a low-rank projection."""
        heads = self.heads
        rank = self.count("kv_lora_rank")
        value = self.count("v_head_dim")
        plain = self.count("qk_nope_head_dim")
        rotary = self.count("qk_rope_head_dim")
        if query_rank := self.count("q_lora_rank", default=0, least=0):
            self.add("whole", self.linear("self_attn.q_a_proj", query_rank, self.hidden))
            self.norm("self_attn.q_a_layernorm", query_rank)
        module = "self_attn.q_b_proj" if query_rank else "self_attn.q_proj"
        self.add("rows", self.linear(module, heads * (plain + rotary), query_rank or self.hidden, heads))
        self.add("whole", self.linear("self_attn.kv_a_proj_with_mqa", rank + rotary, self.hidden))
        self.norm("self_attn.kv_a_layernorm", rank)
        self.add("rows", self.linear("self_attn.kv_b_proj", heads * (plain + value), rank, heads))
        self.add("cols", self.linear("self_attn.o_proj", self.hidden, heads * value, heads))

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
        qkvz = self.linear(
            "linear_attn.in_proj_qkvz", 2 * (groups * key_size + heads * value_size), self.hidden, groups
        )
        ba = self.linear("linear_attn.in_proj_ba", 2 * heads, self.hidden, groups)
        group_values = heads_per_group * value_size
        sections = _interleaved(0, (key_size, key_size, group_values, group_values), groups)
        sections += _interleaved(1, (heads_per_group, heads_per_group), groups)
        self.add("rows", qkvz, ba, bands=in_sections(sections))

        channels = groups * key_size, groups * key_size, heads * value_size  # of q, k and v, end to end
        conv = self.plain("linear_attn.conv1d.weight", sum(channels), 1, self.count("linear_conv_kernel_dim"))
        conv = conv._replace(heads=groups, sections=channels)
        self.add("rows", conv, bands=in_sections(_interleaved(0, channels, groups=1)))

        for name in ("A_log", "dt_bias"):
            self.add("rows", self.plain(f"linear_attn.{name}", heads, heads=heads))
        self.norm("linear_attn.norm", value_size)
        self.add("cols", self.linear("linear_attn.out_proj", self.hidden, heads * value_size, heads))

    def is_sparse(self) -> bool:
        """Whether this layer of a mixture-of-experts model has experts."""
        if self.family.startswith("qwen3"):
            dense = self.config.get("mlp_only_layers", [])
            if isinstance(dense, list) and self.layer in dense:
                return False
            return (self.layer + 1) % self.count("decoder_sparse_step", default=1) == 0
        first = self.count("first_k_dense_replace", default=0, least=0)
        return self.layer >= first and self.layer % self.count("moe_layer_freq", default=1) == 0

    def mlp(self, module: str, width: int, *, bias: bool = False, expert: int | None = None) -> None:
        gate = self.linear(f"{module}.gate_proj", width, self.hidden)
        up = self.linear(f"{module}.up_proj", width, self.hidden)
        halves = in_sections([[Band(0, 0, width)], [Band(1, 0, width)]])
        down = self.linear(f"{module}.down_proj", self.hidden, width)
        for parameter in (
            Parameter((gate, up), "rows", self.layer, halves, expert),
            Parameter((down,), "cols", self.layer, None, expert),
        ):
            self.parameters.append(parameter)
            if bias:
                self.add_biases()

    def experts(self, experts: int) -> None:
        width = self.count("moe_intermediate_size")
        self.add("whole", self.plain("mlp.gate.weight", experts, self.hidden))
        for expert in range(experts):
            self.mlp(f"mlp.experts.{expert}", width, expert=expert)
        if self.family == "qwen3_next":
            self.mlp("mlp.shared_expert", self.count("shared_expert_intermediate_size"))
            self.add("whole", self.plain("mlp.shared_expert_gate.weight", 1, self.hidden))
        elif self.family != "qwen3_moe":
            self.add("whole", self.plain("mlp.gate.e_score_correction_bias", experts, format=FP32))
            if shared := self.count("n_shared_experts", default=0, least=0):
                self.mlp("mlp.shared_experts", width * shared)
