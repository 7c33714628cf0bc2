"""Write and inspect .tflite files. Importing these modules requires the extra `litert`, but not torch."""
