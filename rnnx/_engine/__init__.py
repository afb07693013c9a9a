"""The sequence engine: runs any cell over any mask, fused where it can and step by step where it cannot."""
