"""Input parsing. Every input form, with its masks and resets, becomes one `SequencePlan`."""

from pylstm.sequence.plan import SequencePlan

__all__ = ["SequencePlan"]
