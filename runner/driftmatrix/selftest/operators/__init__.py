"""The self-test of naming an operator: faults inside modules, planted in plain transformers."""
