"""The device protocol on the kernels of `kernels_cl/`, for any driver that can build and launch them."""
