"""What runs in the trainer."""
