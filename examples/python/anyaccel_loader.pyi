from collections.abc import Sequence
from os import PathLike
from typing import Any, final

@final
class Array:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def address(self) -> int: ...
    def copy(self) -> Array: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class Loader:
    def __iter__(self) -> Loader: ...
    def __next__(self) -> Array: ...

@final
class Dataset:
    def __init__(
        self, path: str | PathLike[str], dtype: str, batch_shape: Sequence[int]
    ) -> None: ...
    def __len__(self) -> int: ...
    def load(
        self,
        order: Sequence[int] | None = None,
        *,
        device: str | None = None,
        workers: int | None = None,
        depth: int = 2,
    ) -> Loader: ...

def from_dlpack(producer: object, /) -> Array: ...
