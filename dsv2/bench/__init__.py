"""Benchmarks of kernels and whole models, each as a share of what the device allows."""
