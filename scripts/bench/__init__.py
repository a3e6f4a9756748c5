"""The parts of `benchmark.py` and `gpu_check.py`."""
