"""Model files, serialization, CSV files, and the parsing tools of format plugins."""
