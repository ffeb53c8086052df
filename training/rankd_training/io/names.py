"""Column names, compared without regard to how a file spells them."""

import re


def match_key(name: str) -> str:
    """Return what a file's column and a name in the config must share to match: `User ID` matches `user_id`."""
    return re.sub(r"[\s_-]+", "_", name.strip().strip('"')).casefold()


def snake_case(name: str) -> str:
    """Split a name into words, to guess what its column means: `userId` and `User ID` both become `user_id`."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", separated).strip("_").lower()
