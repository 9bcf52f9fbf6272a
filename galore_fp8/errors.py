"""The error for a run that has to stop although its settings and files are valid."""


class TrainingError(RuntimeError):
    """Its message says all there is to say, so the command line prints no traceback."""
