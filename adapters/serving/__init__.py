"""Writing into an inference engine's live layers, whichever engine it is. `model.EngineModel` is all that it needs."""
