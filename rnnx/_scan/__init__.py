"""`scan`: a function with a loop in it, on the engine that the layers use. PyTorch's side is in `interop`."""
