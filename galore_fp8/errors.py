"""The errors on which a run stops in an orderly way, and how others are quoted."""


class TrainingError(RuntimeError):
    """The settings and files are valid. The message says all there is, so no traceback is printed."""


class BatchError(ValueError):
    """A step's batch cannot be read, on any rank. The step has changed nothing, so the run can be saved."""


def first_line(error: BaseException) -> str:
    """Of its message. CUDA's and Triton's go on with pages of advice."""
    return str(error).strip().partition("\n")[0]
