"""Report renderings, merging of runs, and the regression gate."""
