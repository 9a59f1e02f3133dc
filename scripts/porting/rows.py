"""How a peer's side prints a row of the porting table."""

import json
from collections.abc import Callable

Observe = Callable[[], object]


def row(name: str, run: bool = True, show: bool = True) -> Callable[[Observe], None]:
    """Runs a function at once, and prints its result under the row's first call."""

    def observe(function: Observe) -> None:
        if not run:
            return
        try:
            seen = function()
        except Exception as error:  # noqa: BLE001 - it is reported as that row's result
            seen = {"raised": repr(error)}
        if show:
            print(json.dumps([name, seen]), flush=True)

    return observe
