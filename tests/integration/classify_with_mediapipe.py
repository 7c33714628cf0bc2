"""Print MediaPipe's results as JSON: `classify_with_mediapipe.py MODEL.tflite IMAGES.npy`.

MediaPipe sends usage metrics, so this script refuses to import it unless the process has no network.
"""

import json
import socket
import sys

import numpy as np

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("Run this script under `unshare --net`.")

import mediapipe
from mediapipe.tasks.python import vision

results = []
with vision.ImageClassifier.create_from_model_path(sys.argv[1]) as classifier:
    for pixels in np.load(sys.argv[2]):
        heads = classifier.classify(mediapipe.Image(mediapipe.ImageFormat.SRGB, pixels)).classifications
        results.append([{entry.category_name: entry.score for entry in head.categories} for head in heads])
print(json.dumps(results))
