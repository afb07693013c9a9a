"""Optimisers, which follow PyTorch's number for number."""

from rnnx.optim import lr_scheduler
from rnnx.optim._clip import clip_grad_norm_
from rnnx.optim._rules import SGD, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "RMSprop", "clip_grad_norm_", "lr_scheduler"]
