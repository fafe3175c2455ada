"""How `ModuleSource` reads a torch model: through its wrappers, from its shards, and with its adapters merged."""
