"""The parts of bench/generate."""
