"""What every layer shares: errors, settings, checks of options, progress bars and threads."""
