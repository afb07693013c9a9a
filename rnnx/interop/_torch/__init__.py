"""What `interop.fuse` is made of. Unlike the rest of rnnx, it imports PyTorch."""
