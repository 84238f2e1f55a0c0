"""Steps, resets and calls a vector of environments."""
