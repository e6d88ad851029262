"""A performance model of one worker, fitted from a calibration or from live traffic."""
