"""Measurement about one call: its replays, its errors and what rounding allows. Nothing here judges."""
