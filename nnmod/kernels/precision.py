"""The arithmetic of float32 matrix products and convolutions on the GPU."""

NAMES = ("float32", "tf32", "bfloat16")

chosen = NAMES[0]
