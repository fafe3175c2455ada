"""SGLang. The handles here run in the trainer and never import it; the plug-in runs in its processes."""

from fp8sync.adapters.sglang.handles import SglangEngine, SglangServer
from fp8sync.adapters.sglang.settings import engine_settings

__all__ = ["SglangEngine", "SglangServer", "engine_settings"]
