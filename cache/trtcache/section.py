"""The base of every group of options: forgiving about letter case, strict about unknown names."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)


def lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


AnyCase = BeforeValidator(lower_case)


def with_advice(advice: str) -> WrapValidator:
    """Put this after a pattern, so that the error gives advice and not the regular expression."""

    def check(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(advice) from None

    return WrapValidator(check)


VersionPrefix = Annotated[
    str,
    StringConstraints(pattern=r"^[0-9]{1,6}(\.[0-9]{1,6}){0,3}$"),
    with_advice("write up to four numbers with dots, such as 10.3.0.30"),
]


@dataclass(frozen=True)
class NotInKey:
    """Marks an option that cannot change the engine. Without this or `KeyedAs`, an option is in the key as written."""

    reason: str


@dataclass(frozen=True)
class KeyedAs:
    """Marks an option that keys/resolve.py resolves against the model or the machine. `part` is its key part."""

    part: str


class Section(BaseModel):
    """A group of fields that callers type: names in any letter case, and no unknown ones."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _fold_field_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        folded = {lower_case(name): value for name, value in data.items()}
        if len(folded) < len(data):
            raise ValueError("a field is given twice, in different letter case")
        return folded

    def keyed_as_written(self) -> dict[str, Any]:
        """The fields that are marked neither NotInKey nor KeyedAs and differ from their defaults, nested ones too."""
        found: dict[str, Any] = {}
        for name, field in type(self).model_fields.items():
            if any(isinstance(mark, NotInKey | KeyedAs) for mark in field.metadata):
                continue
            if not isinstance(value := getattr(self, name), Section):
                found |= self.model_dump(mode="json", include={name}, exclude_defaults=True)
            elif inner := value.keyed_as_written():
                found[name] = inner
        return found
