"""Experiments that a YAML file describes."""
