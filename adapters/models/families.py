"""The one table of model families: each Megatron parameter, and the Hugging Face tensors that it holds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from fp8sync.adapters.models.config import ModelConfig
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BF16, FP8, FP32, Format, TensorSpec

Split = Literal["rows", "cols", "vocabulary", "whole"]
LAST = -1  # as a layer: after the last one


class Weight(NamedTuple):
    """A tensor, and how vLLM cuts it: each section into equal parts that keep its `heads` whole."""

    spec: TensorSpec
    heads: int | None = None
    shared_heads: bool = False  # with more ranks than heads, each head goes to several
    sections: tuple[int, ...] = ()


class Band(NamedTuple):
    weight: int  # an index into Parameter.weights
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Parameter:
    """`bands(tp)` lists the rows of all tensor-parallel shards, end to end, if they are not simply one weight's."""

    weights: tuple[Weight, ...]
    split: Split
    layer: int
    bands: Callable[[int], list[Band]] | None = None
    expert: int | None = None


class Model(NamedTuple):
    """The first parameter is the embedding. The last two fields are for a model outside the table."""

    parameters: list[Parameter]
    layers: int
    experts: int
    tied: bool
    assumptions: Sequence[str] = ()
    unfit: Mapping[str, str] | None = None  # why vLLM cannot run each of these tensors in FP8

    @property
    def specs(self) -> list[TensorSpec]:
        return [weight.spec for parameter in self.parameters for weight in parameter.weights]


def describe(config: ModelConfig) -> Model:
    """The model as a trainer with blockwise-FP8 parameters holds it, with the config's ignore list in BF16.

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
    """Each shard holds its part of every section in turn."""

    def bands(tp: int) -> list[Band]:
        return [band for rank in range(tp) for section in sections for band in cut(section, rank, tp)]

    return bands


def cut(bands: list[Band], rank: int, ranks: int) -> Iterator[Band]:
    """One of `ranks` equal parts of `bands`, which lie end to end."""
    size, at = sum(band.stop - band.start for band in bands) // ranks, 0
    for weight, start, stop in bands:
        low, high = max(start, start + rank * size - at), min(stop, start + (rank + 1) * size - at)
        if low < high:
            yield Band(weight, low, high)
        at += stop - start


class _Builder:
    def __init__(self, config: ModelConfig, family: str) -> None:
        self.config, self.family, self.count = config, family, config.count
        self.hidden, self.heads = self.count("hidden_size"), self.count("num_attention_heads")
        self.root = "model.language_model" if "_vl" in config.model_type else "model"
        self.parameters: list[Parameter] = []
        self.layer, self.prefix = 0, ""

    def model(self) -> Model:
        config, layers, tied = self.config, self.count("num_hidden_layers"), self.config.flag("tie_word_embeddings")
        moe = self.family not in ("llama", "qwen2", "qwen3")
        experts = self.count("num_experts", "n_routed_experts", "num_local_experts", least=0) if moe else 0
        table = self.count("vocab_size"), self.hidden
        self.add("vocabulary", self.plain(f"{self.root}.embed_tokens.weight", *table))
        for self.layer in range(layers):
            self.prefix = f"{self.root}.layers.{self.layer}."
            self.norms(input_layernorm=self.hidden, post_attention_layernorm=self.hidden)
            if self.family == "deepseek_v3":
                self.latent_attention()
            elif self.family == "qwen3_next" and self.is_linear_attention():
                self.delta_net()
            else:
                self.attention()
            if experts and self.is_sparse():
                self.experts(experts)
            else:
                self.mlp("mlp", self.count("intermediate_size"), bias=config.flag("mlp_bias"))
        self.layer, self.prefix = LAST, ""
        self.norms(**{f"{self.root}.norm": self.hidden})
        if not tied:
            self.add("vocabulary", self.plain("lm_head.weight", *table))
        return Model(self.parameters, layers, experts, tied)

    def add(self, split: Split, *weights: Weight, bands: Callable[[int], list[Band]] | None = None) -> None:
        self.parameters.append(Parameter(weights, split, self.layer, bands))

    def plain(self, name: str, *shape: int, format: Format = BF16, heads: int | None = None) -> Weight:
        return Weight(TensorSpec(self.prefix + name, shape, format), heads)

    def linear(self, module: str, rows: int, cols: int, heads: int | None = None) -> Weight:
        format = BF16 if self.prefix + module in self.config.ignored else FP8
        return self.plain(f"{module}.weight", rows, cols, format=format, heads=heads)

    def norms(self, **sizes: int) -> None:
        for module, size in sizes.items():
            self.add("whole", self.plain(f"{module}.weight", size))

    def add_biases(self) -> None:
        """Of the last parameter."""
        last = self.parameters[-1]
        specs = [TensorSpec(w.spec.name.removesuffix("weight") + "bias", w.spec.shape[:1], BF16) for w in last.weights]
        biases = tuple(weight._replace(spec=spec) for weight, spec in zip(last.weights, specs, strict=True))
        self.parameters.append(replace(last, weights=biases, split="whole" if last.split == "cols" else last.split))

    def attention(self) -> None:
        config, heads, groups = self.config, self.heads, self.count("num_key_value_heads", default=self.heads)
        if heads % groups:
            raise InputError(f"{heads} attention heads cannot be shared among {groups} key-value heads")
        size, each = self.count("head_dim", default=self.hidden // heads), heads // groups
        copies = 2 if self.family == "qwen3_next" else 1  # an output gate follows each head's query
        query = self.linear("self_attn.q_proj", heads * size * copies, self.hidden, heads)
        key, value = (self.linear(f"self_attn.{kind}_proj", groups * size, self.hidden, groups) for kind in "kv")
        bands = []
        for group in range(groups):
            starts = [
                (head * copies + copy) * size
                for copy in range(copies)
                for head in range(group * each, (group + 1) * each)
            ]
            bands += [Band(0, start, start + size) for start in starts]
            bands += [Band(weight, group * size, (group + 1) * size) for weight in (1, 2)]
        shared = (weight._replace(shared_heads=True) for weight in (key, value))
        self.add("rows", query, *shared, bands=lambda tp: bands)
        biased = self.family == "qwen2" or config.flag("attention_bias")
        if biased:
            self.add_biases()
        self.add("cols", self.linear("self_attn.o_proj", self.hidden, heads * size, heads))
        if biased and self.family == "llama":
            self.add_biases()
        if self.family.startswith("qwen3") or config.flag("use_qk_norm"):
            self.norms(**{"self_attn.q_norm": size, "self_attn.k_norm": size})

    def latent_attention(self) -> None:
        heads, rank, value = self.heads, self.count("kv_lora_rank"), self.count("v_head_dim")
        plain, rotary = self.count("qk_nope_head_dim"), self.count("qk_rope_head_dim")
        if query_rank := self.count("q_lora_rank", default=0, least=0):
            self.add("whole", self.linear("self_attn.q_a_proj", query_rank, self.hidden))
            self.norms(**{"self_attn.q_a_layernorm": query_rank})
        module = "self_attn.q_b_proj" if query_rank else "self_attn.q_proj"
        self.add("rows", self.linear(module, heads * (plain + rotary), query_rank or self.hidden, heads))
        self.add("whole", self.linear("self_attn.kv_a_proj_with_mqa", rank + rotary, self.hidden))
        self.norms(**{"self_attn.kv_a_layernorm": rank})
        self.add("rows", self.linear("self_attn.kv_b_proj", heads * (plain + value), rank, heads))
        self.add("cols", self.linear("self_attn.o_proj", self.hidden, heads * value, heads))

    def is_linear_attention(self) -> bool:
        kinds = self.config.get("layer_types")
        if isinstance(kinds, list) and len(kinds) > self.layer:
            return kinds[self.layer] == "linear_attention"
        return bool((self.layer + 1) % self.count("full_attention_interval", default=4))

    def delta_net(self) -> None:
        groups, heads = self.count("linear_num_key_heads"), self.count("linear_num_value_heads")
        key, size, each = self.count("linear_key_head_dim"), self.count("linear_value_head_dim"), heads // groups
        sections = []
        for weight, widths in enumerate(((key, key, each * size, each * size), (each, each))):  # interleaved by group
            for index, width in enumerate(widths):
                starts = range(sum(widths[:index]), groups * sum(widths), sum(widths))
                sections.append([Band(weight, start, start + width) for start in starts])
        qkvz = self.linear("linear_attn.in_proj_qkvz", 2 * (groups * key + heads * size), self.hidden, groups)
        ba = self.linear("linear_attn.in_proj_ba", 2 * heads, self.hidden, groups)
        self.add("rows", qkvz, ba, bands=in_sections(sections))
        channels = groups * key, groups * key, heads * size
        conv = self.plain("linear_attn.conv1d.weight", sum(channels), 1, self.count("linear_conv_kernel_dim"))
        runs = [[Band(0, sum(channels[:index]), sum(channels[: index + 1]))] for index in range(3)]
        self.add("rows", conv._replace(heads=groups, sections=channels), bands=in_sections(runs))
        for name in ("A_log", "dt_bias"):
            self.add("rows", self.plain(f"linear_attn.{name}", heads, heads=heads))
        self.norms(**{"linear_attn.norm": size})
        self.add("cols", self.linear("linear_attn.out_proj", self.hidden, heads * size, heads))

    def is_sparse(self) -> bool:
        if self.family.startswith("qwen3"):
            dense = self.config.get("mlp_only_layers", [])
            listed = isinstance(dense, list) and self.layer in dense
            return not listed and not (self.layer + 1) % self.count("decoder_sparse_step", default=1)
        first = self.count("first_k_dense_replace", default=0, least=0)
        return self.layer >= first and not self.layer % self.count("moe_layer_freq", default=1)

    def mlp(self, module: str, width: int, *, bias: bool = False, expert: int | None = None) -> None:
        gate, up = (self.linear(f"{module}.{kind}_proj", width, self.hidden) for kind in ("gate", "up"))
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
