"""The short hash by which a run records one of the user's files."""

import hashlib


def content_digest(*contents: bytes) -> str:
    """It stands in for a version, so that a run is not resumed after an edit."""
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:12]
