"""Errors that a user can act on. Each message names the cause and the remedy."""


class AutoDeployError(Exception):
    """The base of every error that AutoDeploy raises on purpose."""


class ConfigError(AutoDeployError, ValueError):
    """A setting is unknown, invalid, or cannot be met on this device."""


class RequestError(AutoDeployError, ValueError):
    """One request is invalid. The engine and all other requests are unharmed."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        """`param` is the field at fault, and `code` is the name that OpenAI's API has for the fault."""
        super().__init__(message)
        self.param = param
        self.code = code


class ContextLengthError(RequestError):
    """A request needs more tokens than the model's context holds."""

    def __init__(self, message: str, tokens: int = 0, limit: int = 0) -> None:
        """For a text that was too long to tokenize whole, `tokens` is a lower bound."""
        super().__init__(message, code="context_length_exceeded")
        self.tokens = tokens
        self.limit = limit


class UnsupportedModelError(AutoDeployError):
    """The model cannot be compiled into something that is known to be correct."""


class CheckpointError(AutoDeployError):
    """The model's files are missing, unreachable or damaged."""


class UnavailableError(AutoDeployError):
    """The model is asleep, or waits for its weights. The same request will work later."""
