"""Nautilus: plain PyTorch mathematics in, tuned GPU kernels out."""
