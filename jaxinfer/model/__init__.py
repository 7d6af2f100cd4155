"""The one decoder, as each device of the mesh runs it."""
