"""Export as C. `writer` traces a model into one `Program`, and `source` spells that out."""
