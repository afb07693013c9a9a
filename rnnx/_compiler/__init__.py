"""The cell compiler: trace a cell, hoist what needs no state, differentiate the rest, and plan two loops."""
