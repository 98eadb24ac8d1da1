"""Pickles of an `Operand` may name this module."""

from packmul.operands import Operand as Operand
