"""The one exception tree. A message says what is wrong, with what, and what to do about it."""

from collections.abc import Iterable
from typing import Any, ClassVar

_MAX_LISTED = 20


class TrtcacheError(Exception):
    """A failure with a stable `code`. `extra` holds its machine-readable particulars."""

    code: ClassVar[str] = "internal_error"
    retryable: ClassVar[bool] = False

    def __init__(self, detail: str, **extra: Any) -> None:
        super().__init__(detail)
        self.detail = detail
        self.extra = extra


class UnauthorizedError(TrtcacheError):
    code = "unauthorized"


class ForbiddenError(TrtcacheError):
    code = "forbidden"


class NotFoundError(TrtcacheError):
    code = "not_found"


class NotReadyError(TrtcacheError):
    code = "not_ready"


class RequestTimeoutError(TrtcacheError):
    code = "request_timeout"
    retryable = True


class InUseError(TrtcacheError):
    code = "in_use"


class AlreadyFinishedError(TrtcacheError):
    code = "already_finished"


class EngineNotKeptError(TrtcacheError):
    code = "engine_not_kept"


class SourceNotKeptError(TrtcacheError):
    code = "source_not_kept"


class InterfaceChangedError(TrtcacheError):
    code = "interface_changed"


class PreconditionFailedError(TrtcacheError):
    code = "precondition_failed"


class TooLargeError(TrtcacheError):
    code = "too_large"


class QueueFullError(TrtcacheError):
    code = "queue_full"
    retryable = True


class UnavailableError(TrtcacheError):
    code = "unavailable"
    retryable = True


class CacheFullError(TrtcacheError):
    code = "cache_full"


class InvalidModelError(TrtcacheError):
    code = "invalid_model"


class InvalidOptionsError(TrtcacheError):
    code = "invalid_options"


class BlobMissingError(TrtcacheError):
    code = "blob_missing"


class DigestMismatchError(TrtcacheError):
    code = "digest_mismatch"


class SignatureInvalidError(TrtcacheError):
    code = "signature_invalid"


class InvalidImportError(TrtcacheError):
    code = "invalid_import"


class ExternalDataMissingError(TrtcacheError):
    code = "external_data_missing"


class ProfileRequiredError(TrtcacheError):
    code = "profile_required"


class CalibrationRequiredError(TrtcacheError):
    code = "calibration_required"


class InvalidCalibrationError(TrtcacheError):
    code = "invalid_calibration"


class UnsupportedOperatorError(TrtcacheError):
    code = "unsupported_operator"


class PluginError(TrtcacheError):
    code = "plugin_error"


class TargetUnavailableError(TrtcacheError):
    code = "target_unavailable"


class AccuracyNotMetError(TrtcacheError):
    code = "accuracy_not_met"


class BuildFailedError(TrtcacheError):
    code = "build_failed"


class BuilderCrashedError(TrtcacheError):
    code = "builder_crashed"


class BuildTimeoutError(TrtcacheError):
    code = "build_timeout"
    retryable = True


class OutOfMemoryError(TrtcacheError):
    code = "out_of_memory"
    retryable = True


def error_class(code: str) -> type[TrtcacheError]:
    return next((kind for kind in TrtcacheError.__subclasses__() if kind.code == code), TrtcacheError)


def listed(items: Iterable[str], separator: str = ", ") -> str:
    """Join items for a message, cut short where there are too many to read."""
    items = list(items)
    rest = len(items) - _MAX_LISTED
    return separator.join(items[:_MAX_LISTED]) + (f" and {rest} more" if rest > 0 else "")
