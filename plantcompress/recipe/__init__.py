"""The recipe schema, its YAML form, and the resolved stage configurations."""
