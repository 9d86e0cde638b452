"""The CUDA device, and the mover that copies between it and host memory."""
