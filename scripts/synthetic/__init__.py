"""Stand-in checkpoints of any size, for tests and benchmarks.

Their names and shapes are written out here, apart from tensor_maps/, so that each checks the other.
"""
