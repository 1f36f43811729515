"""A NumPy reference implementation of each architecture, independent of service/."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def extract_windows(x, shape, stride, padding):
    """Return a view of shape (channels, rows, columns, window rows, window columns)."""
    padding_y, padding_x = np.broadcast_to(padding, 2)
    stride_y, stride_x = np.broadcast_to(stride, 2)
    x = np.pad(x, [(0, 0), (padding_y, padding_y), (padding_x, padding_x)])
    return sliding_window_view(x, shape, axis=(1, 2))[:, ::stride_y, ::stride_x]


def convolve(x, kernels, bias, stride=1, padding=0):
    windows = extract_windows(x, kernels.shape[2:], stride, padding)
    return np.einsum("cyxij,kcij->kyx", windows, kernels) + bias[:, None, None]


def apply_pooling(x, kind):
    return {"max": np.max, "average": np.mean, "sum": np.sum}[kind](
        extract_windows(x, (2, 2), 2, 0), axis=(3, 4)
    )


def relu(x):
    return np.maximum(x, 0)


ACTIVATIONS = {"relu": relu, "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "tanh": np.tanh}


def apply_dense(weights, name, x):
    return weights[f"{name}.weight"] @ x + weights[f"{name}.bias"]


def softmax(logits):
    exponentials = np.exp(logits - logits.max(0))
    return exponentials / exponentials.sum(0)


def run_lenet(config, weights, x):
    outputs = {}
    x = x.astype(np.float64)
    activate = ACTIVATIONS[config.activation]
    for n in "12":
        outputs[f"conv{n}"] = activate(
            convolve(x, weights[f"conv{n}.weight"], weights[f"conv{n}.bias"])
        )
        outputs[f"pool{n}"] = x = apply_pooling(outputs[f"conv{n}"], config.pooling)
    outputs["flatten"] = x.ravel()
    outputs["fc1"] = activate(apply_dense(weights, "fc1", outputs["flatten"]))
    outputs["fc2"] = activate(apply_dense(weights, "fc2", outputs["fc1"]))
    outputs["output"] = apply_dense(weights, "output", outputs["fc2"])
    if config.none_class:
        outputs["familiarity"] = outputs["output"].max()
    return outputs


def run_sliding_lenet(config, weights, x):
    def apply_convolution(name, x, stride=1, padding=0):
        return convolve(x, weights[f"{name}.weight"], weights[f"{name}.bias"], stride, padding)

    def apply_max_pooling(x, shape):
        return extract_windows(x, shape, shape, 0).max(axis=(3, 4))

    outputs = {"conv1": relu(apply_convolution("conv1", x.astype(np.float64), stride=2, padding=2))}
    outputs["conv2"] = relu(apply_convolution("conv2", outputs["conv1"], padding=1))
    outputs["pool2"] = apply_max_pooling(outputs["conv2"], (2, 2))
    outputs["conv3"] = relu(apply_convolution("conv3", outputs["pool2"], padding=1))
    outputs["pool3"] = apply_max_pooling(outputs["conv3"], (2, 1))
    outputs["conv4"] = relu(apply_convolution("conv4", outputs["pool3"], padding=1))
    outputs["conv5"] = relu(apply_convolution("conv5", outputs["conv4"], padding=(0, 1)))
    outputs["conv6"] = x = relu(apply_convolution("conv6", outputs["conv5"], padding=(0, 2)))
    for name, dilation in [("conv7", 3), ("conv8", 6)][: len(config.filters) - 6]:
        taps = weights[f"{name}.weight"]
        kernels = np.zeros((*taps.shape[:3], 2 * dilation + 1))
        kernels[..., ::dilation] = taps
        outputs[name] = x = relu(convolve(x, kernels, weights[f"{name}.bias"], 1, (0, dilation)))
    outputs["output"] = apply_convolution("output", x)
    return outputs


def run_textcnn(config, weights, ids):
    outputs = {"embedding": weights["embedding.weight"][ids].astype(np.float64)}
    if config.quantised:
        outputs["embedding"] = (outputs["embedding"] - 128) * weights["embedding.scale"]
    for width in config.widths:
        kernels = weights[f"conv{width}.weight"].transpose(0, 2, 1)[:, None]  # as 2-D kernels
        maps = convolve(outputs["embedding"][None], kernels, weights[f"conv{width}.bias"])
        outputs[f"conv{width}"] = relu(maps[:, :, 0])
    x = 0
    size = config.passage or len(ids)
    for start in range(0, len(ids), size):
        passage = slice(start, start + size)
        maxima = [outputs[f"conv{width}"][:, passage].max(1, initial=0) for width in config.widths]
        x += np.concatenate(maxima) * len(ids[passage]) / len(ids)
    outputs["pool"] = x
    if config.mean:
        total = outputs["embedding"].sum(0)
        outputs["mean"] = 4 * total / max(np.linalg.norm(total), 1e-12)
        x = np.concatenate([x, outputs["mean"]])
    if config.hidden:
        outputs["hidden"] = x = relu(apply_dense(weights, "hidden", x))
    logits = apply_dense(weights, "output", x)
    if config.gate:
        outputs["gate"] = gate = ACTIVATIONS["sigmoid"](apply_dense(weights, "gate", x))
        logits = np.log(gate * softmax(logits) + (1 - gate) / len(logits) + 1e-7)
    outputs["output"] = logits
    return outputs


def forward(artifacts, item):
    return run_architecture(artifacts.manifest.architecture, artifacts.weights, item)


def run_architecture(config, weights, item):
    implementations = {
        "lenet": run_lenet,
        "sliding_lenet": run_sliding_lenet,
        "textcnn": run_textcnn,
    }
    return implementations[config.kind](config, weights, item)
