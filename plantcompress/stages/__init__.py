"""The stage runners: one function from a config and a `StageContext` to a `StageOutput` for each kind."""
