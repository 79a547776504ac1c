"""Constrained types for flags, beside pydantic's own. A value outside a field's constraint is refused."""

from typing import Annotated

from pydantic import Field, StringConstraints

Fraction = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
TableKey = Annotated[str, StringConstraints(to_lower=True)]  # a key of one of the script's tables, in any letter case
