"""Each figure is a ratio to a reference measured in the same run. `python -m benchmarks` runs them all."""
