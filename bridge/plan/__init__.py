"""What the trainer offers, and which of it fills each rank. Pure: no memory and no network."""
