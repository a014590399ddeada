"""The comparison that bench/compare runs."""
