"""Errors that reach the user as one message, without a traceback."""

import errno


class UsageError(Exception):
    """Bad usage, bad input, or a missing backend or device. The command exits with status 2."""


def full_disk(error: BaseException) -> UsageError | None:
    """What to tell the user, if the error is for want of room on a disk."""
    if not isinstance(error, OSError) or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return None
    return UsageError(f"cannot write {error.filename or 'a file'}: {error.strerror}. Make room, then run it again.")
