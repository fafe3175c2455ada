"""What only the trainer's first rank does: it talks to each engine, and decides for all ranks."""
