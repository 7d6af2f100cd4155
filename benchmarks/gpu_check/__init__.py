"""`make gpu-check`: the acceptance run for a GPU or a single-host TPU."""
