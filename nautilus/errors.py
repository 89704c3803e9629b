"""The errors that Nautilus raises."""


class NautilusError(Exception):
    """The base of every error of ours."""


class InternalError(NautilusError):
    """A stage broke a rule of the form that it writes. This is always a bug in Nautilus."""


class Unsupported(NautilusError):
    """A stage cannot serve this input. The message says why, for the report."""


class DeviceLost(InternalError):
    """A candidate left the GPU in a state that only a new process can recover from."""


class NonePassed(InternalError):
    """The gate refused every candidate of a region."""


def without_frames(error: NautilusError) -> NautilusError:
    """A copy that can be kept. A traceback holds every frame of the stack, and so the callers' tensors."""
    return type(error)(*error.args)
