"""Times the planners' candidates, fits their constants, and reports how good their choices are."""
