"""NVIDIA GPUs: ragged paged attention in Pallas Mosaic GPU."""
