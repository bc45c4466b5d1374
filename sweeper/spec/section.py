"""What every section of space.yaml has in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


class Section(BaseModel):
    """Unknown keys are refused, and a key that is left blank takes its default."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_unset(cls, written: Any) -> Any:
        if isinstance(written, dict):
            known = cls.model_fields
            return {k: v for k, v in written.items() if v is not None or k not in known}
        return written
