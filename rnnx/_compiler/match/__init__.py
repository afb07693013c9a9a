"""Recognises the standard cells by what they compute."""
