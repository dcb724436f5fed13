"""Verification of a model against the framework that it came from.

A round trip through pylstm cannot detect a bug that its reader and writer share, so the reference of each comparison
is the framework itself: a model in this process (`live`), or a file in its own runtime (`conversion`).
"""

from pylstm.verification.live import VerificationReport, verify

__all__ = ["VerificationReport", "verify"]
