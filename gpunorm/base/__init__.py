"""What every layer shares: errors, settings, checks of options, progress bars and threads."""

__version__ = "0.4.0"
