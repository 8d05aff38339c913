"""Pure functions from a recorded `NativeRun` to its report. Start at `assessment.judge`."""
