"""FastAPI and mosec on eager torch, with the default backbone and torchvision transforms."""

import io
import os
from collections.abc import Sequence
from typing import Any

import torch
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from mosec import Runtime, Server, Worker
from PIL import Image
from torchvision import transforms

from service.training.image.pretrained import DEFAULT_BACKBONE, load_backbone

CLASS_COUNT = 3


class PhotoModel:
    """Its head has random weights, so only its speed is compared."""

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self._network, config, _ = load_backbone(DEFAULT_BACKBONE)
        self._network.reset_classifier(CLASS_COUNT)
        resize = transforms.Resize((config.size, config.size))
        normalise = transforms.Normalize(config.mean, config.std)
        self._transform = transforms.Compose([resize, transforms.ToTensor(), normalise])

    @torch.inference_mode()
    def classify_files(self, files: Sequence[bytes]) -> list[dict[str, Any]]:
        images = [self._transform(Image.open(io.BytesIO(file)).convert("RGB")) for file in files]
        rows = self._network(torch.stack(images)).softmax(1)
        return [{"label": int(row.argmax()), "probabilities": row.tolist()} for row in rows]


def create_app() -> FastAPI:
    app = FastAPI()
    model = PhotoModel()

    async def classify_request(request: Request) -> JSONResponse:
        return JSONResponse(model.classify_files([await request.body()])[0])

    app.post("/classify/image")(classify_request)
    return app


class PhotoWorker(Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.model = PhotoModel()

    def deserialize(self, data: bytes) -> bytes:
        return bytes(data)

    def forward(self, data: Any) -> Any:
        is_batch = isinstance(data, list)
        return self.model.classify_files(data) if is_batch else self.model.classify_files([data])[0]


if __name__ == "__main__":
    batch_size = int(os.environ["PEER_BATCH_SIZE"])
    server = Server()
    runtime = Runtime(PhotoWorker, max_batch_size=batch_size, max_wait_time=1)
    server.register_runtime({"/classify/image": [runtime]})
    server.run()
