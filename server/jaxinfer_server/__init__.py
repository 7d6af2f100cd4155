"""The HTTP server. Its routes and flags are public; its Python names are not."""
