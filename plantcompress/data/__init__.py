"""Data loading: from directories and CSV files to decoded, deduplicated and split images."""
