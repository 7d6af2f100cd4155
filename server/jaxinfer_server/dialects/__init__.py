"""Wire formats to Requests, and Outputs to wire formats. Nothing else."""
