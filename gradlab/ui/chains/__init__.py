"""Chains as editable data: their layers, inputs, code and file."""
