"""Stacks of standard layers on cuDNN 9. Each module uses those before it:

api         the C functions, through ctypes
handle      the library's handle and workspace on one card
network     a stack's descriptor, and the layout of its weights
passes      the forward and backward calls for one set of lengths
algorithms  the choice between the standard algorithm and the persistent ones
layer       what the device offers to the engine
"""
