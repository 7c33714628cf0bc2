"""Network builders. Each takes a `BuildConfig` and is named by an entry in `models.registry`."""
