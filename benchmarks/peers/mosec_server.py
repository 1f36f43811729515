"""mosec, with dynamic batches of at most PEER_BATCH_SIZE requests and a 1 ms batching window."""

import json
import os
from typing import Any

from mosec import Runtime, Server, Worker

from benchmarks.peers.inference import PeerModels

MAX_BATCH_SIZE = int(os.environ["PEER_BATCH_SIZE"])


class ClassifierWorker(Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.models = PeerModels()

    def deserialize(self, data: bytes) -> Any:
        return json.loads(data) if data.startswith(b"{") else bytes(data)

    def forward(self, data: Any) -> Any:
        return self._classify_batch(data) if MAX_BATCH_SIZE > 1 else self._classify_batch([data])[0]

    def _classify_batch(self, bodies: list[Any]) -> list[Any]:
        """Dispatch on the first body, as the benchmark never mixes request types."""
        if isinstance(bodies[0], bytes):
            return self.models.digits.classify_items(bodies)
        if "text" in bodies[0]:
            return self.models.sentiment.classify_items([body["text"] for body in bodies])
        return [self.models.classify_json(body) for body in bodies]


if __name__ == "__main__":
    server = Server()
    runtime = Runtime(ClassifierWorker, max_batch_size=MAX_BATCH_SIZE, max_wait_time=1)
    server.register_runtime({"/classify/image": [runtime], "/classify/text": [runtime]})
    server.run()
