"""FastAPI under uvicorn, in its fastest form: inference on the event loop, no response encoder."""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from benchmarks.peers.inference import PeerModels

app = FastAPI()
models = PeerModels()


async def classify_request(request: Request) -> JSONResponse:
    if request.headers["content-type"] == "application/json":
        return JSONResponse(models.classify_json(await request.json()))
    return JSONResponse(models.digits.classify_items([await request.body()])[0])


for modality in "image", "text":
    app.post(f"/classify/{modality}")(classify_request)
