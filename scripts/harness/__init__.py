"""What scripts/benchmark and scripts/soak are made of."""
