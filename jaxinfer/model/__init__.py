"""The model as Flax NNX modules, with the shapes that one device of the mesh holds."""
