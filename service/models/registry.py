"""The list of architectures."""

from typing import Annotated

from pydantic import Field

from service.models.backbone.config import BackboneConfig
from service.models.lenet.config import LeNetConfig
from service.models.sliding_lenet.config import SlidingLeNetConfig
from service.models.textcnn.config import TextCNNConfig

# To register an architecture, add its config here.
AnyArchitecture = Annotated[
    BackboneConfig | LeNetConfig | SlidingLeNetConfig | TextCNNConfig, Field(discriminator="kind")
]
