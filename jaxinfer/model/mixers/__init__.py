"""The parts of a layer that mix across tokens. Each declares its cache."""
