"""Everything around an experiment: one run in `run`, many in `sweep`, and finished ones in `report`."""
