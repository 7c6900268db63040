"""BASiCS with spike-ins (Vallejos, Marioni and Richardson 2015)."""
