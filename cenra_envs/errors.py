"""The one way in which CenRA gives up."""


class Stop(Exception):
    """A refusal whose cause fits in one line. A command prints that line and ends with exit status 1."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))
