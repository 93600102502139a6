"""Configurations, devices and dtypes. Internal, except for what `gradlab` itself exports."""

from gradlab.backend.config import Config

__all__ = ["Config"]
