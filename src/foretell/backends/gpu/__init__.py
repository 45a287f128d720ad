"""The back end for any GPU, through WebGPU."""
