"""Reading calibration and validation samples from arrays, images and archives."""
