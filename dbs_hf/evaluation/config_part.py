"""The base class of every config section."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

type OneOrMore[T] = Annotated[
    tuple[T, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    Field(min_length=1),
]


class ConfigPart(BaseModel):
    """Rejects unknown keys, so that a misspelled key is never ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
