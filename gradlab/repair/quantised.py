"""Find a model's quantised layers, and put their float originals back."""

from collections.abc import Iterable

from gradlab.frameworks.modules import entries, is_from, walk
from gradlab.frameworks.object_graph import ObjectGraph
from gradlab.frameworks.protocols import Framework, Module, Tensor
from gradlab.replay.copying import Copier, adapted


def is_packed(module: Module) -> bool:
    """Whether it is a layer of `torch.ao`, whose quantised weights are not among its parameters."""
    return is_from("torch.ao.nn", type(module)) and "quantized" in type(module).__module__.split(".")


def quantised_layers(framework: Framework, model: Module, reference: Module) -> list[str]:
    """The layers that are quantised in `model`, and in float under the same name in `reference`."""

    def is_quantised(module: Module) -> bool:
        weights = (weight for _, weight in entries(module._parameters))
        return is_packed(module) or any(framework.unpacked(weight) is not None for weight in weights)

    model, reference = adapted(framework, model, reference)
    originals = dict(walk(reference))
    return [
        name
        for name, module in walk(model)
        if name in originals and is_quantised(module) and not is_quantised(originals[name])
    ]


def with_float_layers(framework: Framework, model: Module, reference: Module, names: Iterable[str]) -> Module:
    """`model` with these layers taken from `reference`.

    It shares tensors with both, so copy it before use.
    """
    if not (names := list(names)):
        return model
    layers, originals = dict(walk(model)), dict(walk(reference))
    # A float layer that was tied to a layer which stays, such as an embedding, is tied to it again.
    staying = {
        id(original): weight
        for name in (layers.keys() & originals.keys()) - set(names)
        for key, weight in entries(layers[name]._parameters)
        if (original := originals[name]._parameters.get(key)) is not None
        and _is_same(framework, weight, original)
    }
    restored = [originals[name] for name in names]
    tie = Copier(framework, ObjectGraph(framework, restored), lambda tensor: staying.get(id(tensor), tensor))
    copier = Copier(framework, ObjectGraph(framework, [model]), lambda tensor: tensor)
    copier.twins.update({id(layers[name]): tie(originals[name]) for name in names})
    return copier(model)


def _is_same(framework: Framework, weight: Tensor, original: Tensor) -> bool:
    a, b = ((tensor.shape, tensor.dtype, tensor.device) for tensor in (weight, original))
    return a == b and framework.unpacked(weight) is None and bool((weight == original).all())
