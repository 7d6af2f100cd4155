"""What a checkpoint is on disk, and how it is made from a Hugging Face model."""
