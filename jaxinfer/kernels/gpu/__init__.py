"""NVIDIA GPUs: ragged paged attention and a grouped matmul, in Pallas Mosaic GPU."""
