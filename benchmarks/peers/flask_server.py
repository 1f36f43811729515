"""Stock Flask under gunicorn's sync worker."""

from flask import Flask, request

from benchmarks.peers.inference import Json, PeerModels

app = Flask(__name__)
models = PeerModels()


@app.post("/classify/image")
def classify_image() -> Json:
    if request.is_json:
        return models.classify_json(request.get_json())
    return models.digits.classify_items([request.get_data()])[0]


@app.post("/classify/text")
def classify_text() -> Json:
    return models.classify_json(request.get_json())


@app.post("/full-decode")
def classify_with_full_decode() -> Json:
    return models.classify_with_full_decode(request.get_data())
