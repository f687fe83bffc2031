"""Audio reading, resampling, voice activity detection and segmentation."""
