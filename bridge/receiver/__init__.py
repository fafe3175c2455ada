"""What runs in each rank of an engine."""
