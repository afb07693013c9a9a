"""The device protocol and its implementations. Nothing here knows of modules or autograd."""
