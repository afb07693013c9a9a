"""What all devices share while they run: recordings, caches, the tuner, and the process around them."""
