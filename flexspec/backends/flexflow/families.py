"""The model types that the engine has graphs for."""

from .llama import Llama
from .opt import Opt
from .shape import Config, Shape

_FAMILIES: dict[str, type[Shape]] = {Llama.FAMILY: Llama, Opt.FAMILY: Opt}


def shape_of(config: Config) -> Shape:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise ValueError(f"model type {model_type!r}")
    return _FAMILIES[model_type].from_config(config)


def unsupported(config: Config) -> list[str]:
    """The features of a model that the engine has no kernels for."""
    try:
        return shape_of(config).unsupported(config)
    except ValueError as error:
        return [str(error)]
