"""The engine's only boundary to the device. `interface` and `sampling_inputs` need no JAX."""
