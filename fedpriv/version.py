"""The release that this is. The package's metadata reads it from here."""

__version__ = "0.5.0"
