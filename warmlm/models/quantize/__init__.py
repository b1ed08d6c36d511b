"""Quantises weights for --quantize, by rounding or by calibration."""
