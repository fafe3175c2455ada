"""SGLang's own fastest update from a colocated trainer, in a release before 1.0: tensors in flattened buckets."""

from collections.abc import Iterator, Sequence
from typing import Any

import requests
import torch

Named = tuple[str, torch.Tensor]
BUCKET_BYTES = 2 << 30


def _buckets(tensors: Sequence[Named]) -> Iterator[Sequence[Named]]:
    start = size = 0
    for index, (_, tensor) in enumerate(tensors):
        if size and size + tensor.nbytes > BUCKET_BYTES:
            yield tensors[start:index]
            start, size = index, 0
        size += tensor.nbytes
    yield tensors[start:]


def update(server: Any, tensors: Sequence[Named]) -> None:
    from sglang.srt.utils import MultiprocessingSerializer
    from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    monkey_patch_torch_reductions()
    for part in _buckets(tensors):
        bucket = FlattenedTensorBucket(named_tensors=list(part))
        flat = {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}
        handle = MultiprocessingSerializer.serialize(flat, output_str=True)
        torch.cuda.synchronize()
        body = {"serialized_named_tensors": [handle], "load_format": "flattened_bucket", "flush_cache": False}
        server.post("/update_weights_from_tensor", body)
    requests.post(f"{server.url}/flush_cache", headers=server.headers, timeout=60).raise_for_status()
