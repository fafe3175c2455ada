"""What makes the bytes of a sync from the trainer's weights. It knows no link and no engine."""
