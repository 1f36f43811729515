"""Write the container's pinned requirements from the versions installed in this environment."""

from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CUDA_EXCLUDED = {"scikit-learn", "transformers"}  # only training needs them
CPU_EXCLUDED = {
    "huggingface-hub",
    "onnx",
    "onnx-ir",
    "onnxscript",
    "openpyxl",
    "timm",
    "torch",
    "torchvision",
    *CUDA_EXCLUDED,
}


def collect_pins(name: str, extras: set[str], excluded: set[str]) -> set[str]:
    """Return `package==version` for the transitive dependencies of the distribution `name`."""
    pins = set()
    for requirement in map(Requirement, distribution(name).requires or []):
        applies = not requirement.marker or any(
            requirement.marker.evaluate({"extra": extra}) for extra in {"", *extras}
        )
        if applies and requirement.name not in excluded:
            pins.add(
                f"{canonicalize_name(requirement.name)}=={distribution(requirement.name).version}"
            )
            pins |= collect_pins(requirement.name, requirement.extras, excluded)
    return pins


if __name__ == "__main__":
    cpu_pins = collect_pins("convserve", {"otel"}, CPU_EXCLUDED)
    cuda_pins = collect_pins("convserve", set(), CUDA_EXCLUDED) - cpu_pins
    for target, pins in {"cpu": cpu_pins, "cuda": cuda_pins}.items():
        lines = ["# Written by `make pins`.", *sorted(pins), ""]
        Path(__file__).with_name(f"requirements-{target}.txt").write_text("\n".join(lines))
