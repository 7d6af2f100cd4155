"""From the images of a chat to tiles for the vision tower."""
