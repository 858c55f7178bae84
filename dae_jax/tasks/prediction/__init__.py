"""Classification and regression: probes, output layers and calibration."""
