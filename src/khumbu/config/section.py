"""The base class and constrained field types of all config sections."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _wrap_scalar_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


ScalarToList = BeforeValidator(_wrap_scalar_in_list)
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]
IdentifierTuple = Annotated[tuple[Identifier, ...], ScalarToList]
PathTuple = Annotated[tuple[Path, ...], ScalarToList]
PositiveInt = Annotated[int, Field(ge=1)]
PositiveIntTuple = Annotated[tuple[PositiveInt, ...], ScalarToList, Field(min_length=1)]
PositiveFloat = Annotated[float, Field(gt=0)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
DeviceName = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]


class ConfigSection(BaseModel):
    """An immutable config section that rejects unknown keys. Field docstrings are published in docs/config.md."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )
