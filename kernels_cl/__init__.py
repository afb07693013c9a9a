"""The device code, in OpenCL C 1.1. A `$name` in a file is filled in by `rnnx.backends.codegen`."""
