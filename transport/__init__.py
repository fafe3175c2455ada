"""Moves messages and shares memory between processes. Knows no model and no FP8."""
