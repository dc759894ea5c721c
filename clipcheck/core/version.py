"""The version of clipcheck itself."""

__version__ = "0.1.0.dev0"
