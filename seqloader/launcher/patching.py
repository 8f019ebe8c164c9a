"""The one place where torch is patched: our loader under the name of torch's."""

from abc import ABCMeta
from typing import Any

import torch.utils.data

from seqloader import dataloader
from seqloader.dataloader import T_co

_TorchLoader = torch.utils.data.DataLoader


class DataLoader(dataloader.DataLoader[T_co], metaclass=ABCMeta):
    """Our loader, but `isinstance` accepts whatever it would accept for torch's class.

    Frameworks give each rank its share only of a loader that passes that test.
    """

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return issubclass(other, _TorchLoader) if cls is DataLoader else NotImplemented

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # `StatefulDataLoader` has an engine and a state of its own, and skips our `__init__`.
        if cls.__module__.startswith("torchdata.") and cls.__bases__ == (DataLoader,):
            cls.__bases__ = (_TorchLoader,)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self) is not DataLoader:
            return super().__reduce_ex__(protocol)
        return dataloader.new_launched_loader, (), self.__getstate__()


def patch_torch() -> None:
    for module in (torch.utils.data, torch.utils.data.dataloader):
        vars(module)["DataLoader"] = DataLoader
