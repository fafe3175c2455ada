"""The `fp8sync` command: one module per subcommand."""
