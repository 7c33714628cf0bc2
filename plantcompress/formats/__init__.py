"""The stored formats: `report.json`, `model.json`, and the layout of a run directory."""
