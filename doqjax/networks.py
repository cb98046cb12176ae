"""Networks and trainers for `learn`, and the trainable quantizer layer."""

from doqjax.neural.layer import QuantizerLayer
from doqjax.neural.modules import Gated, Logistic
from doqjax.neural.training import Adam, LevenbergMarquardt

__all__ = ["Adam", "Gated", "LevenbergMarquardt", "Logistic", "QuantizerLayer"]
