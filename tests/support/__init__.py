"""What tests and benchmarks share. `stack/` needs the real libraries."""
