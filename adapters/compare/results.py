"""What a comparison of formats finds."""

import msgspec


class FormatCost(msgspec.Struct, frozen=True):
    """A model in one format. A KL is from the model as it was given, in nats for each token."""

    quantized_share: float  # of the model's values
    bytes: int
    kl: float
    layers: dict[str, float]  # for each quantized weight, the norm of its error over its own
    ignore: list[str]  # the modules that gain most from staying unquantized, the best first
    bytes_with_ignore: int
    kl_with_ignore: float


class Comparison(msgspec.Struct, frozen=True):
    """The cost of each format, by its name."""

    formats: dict[str, FormatCost]
    refused: dict[str, str]  # why, for each format that vLLM can run on no layer of the model
    tokens: int  # of the text
    activations_modelled: bool = False  # only weights are rounded
