"""Triton kernels. Importing this package needs torch and Triton."""
