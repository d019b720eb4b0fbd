"""Several cards, played by the CPU as cpu:0, cpu:1 and so on. Plain cpu is the host."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_HOST = torch.device("cpu")
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_ACROSS_CARDS = ("copy_", "__set__", "_has_compatible_shallow_copy_type")


def card(index):
    return torch.device("cpu", index)


class Cards(TorchFunctionMode):
    """Inside it, a tensor remembers its card, and an operation that mixes two fails."""

    def __init__(self):
        super().__init__()
        self._homes = {}

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        name = getattr(function, "__name__", "")
        if function == torch.Tensor.device.__get__:
            return self._home(arguments[0])
        if name in ("to", "cpu"):
            return self._move(function, arguments, options)
        if name in _ACROSS_CARDS:
            return function(*arguments, **options)
        inputs = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        if name == "__deepcopy__":
            inputs = inputs[:1]  # the rest is its memo
        homes = {self._home(each) for each in inputs if each.ndim or self._home(each) != _HOST}
        if function in _INDEXING and self._home(arguments[0]) != _HOST:
            homes.discard(_HOST)  # indices may be on the host
        if len(homes) > 1 or (name == "numpy" and homes - {_HOST}):
            raise RuntimeError(f"{name} has tensors on {sorted(map(str, homes))}")
        result = function(*arguments, **options)
        home = options.get("device") or next(iter(homes), _HOST)
        for each in tree_leaves(result):
            if torch.is_tensor(each) and (each.ndim or options.get("device") or homes):
                self._settle(each, torch.device(home))
        return result

    def _move(self, function, arguments, options):
        tensor, *others = arguments
        named = [self._home(each) if torch.is_tensor(each) else each for each in others]
        devices = [each for each in (*named, *options.values()) if type(each) is torch.device]
        home = _HOST if function.__name__ == "cpu" else next(iter(devices), self._home(tensor))
        result = function(*arguments, **options)
        return self._settle(result if home == self._home(tensor) else result.clone(), home)

    def _home(self, tensor):
        if tensor.is_meta:
            return tensor.device
        return self._homes.get(StorageWeakRef(tensor.untyped_storage()), _HOST)

    def _settle(self, tensor, home):
        if home.index is not None:
            self._homes[StorageWeakRef(tensor.untyped_storage())] = home
        return tensor
