"""What can be said of a model before any trainer or engine has loaded it: for `check`, `config` and `serve`."""
