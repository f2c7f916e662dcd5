import inspect
import math
import types

import pytest

from loader_server.intercept.patching import divert, rebind


def test_every_reference_to_a_function_is_diverted_and_its_defaults_hold():
    def add(first, second=2, *, third=3):
        return first + second + third

    bound_earlier, signature = add, inspect.signature(add)
    divert(add, lambda original, *args, **kwargs: 10 * original(*args, **kwargs))
    divert(add, lambda original, *args, **kwargs: -original(*args, **kwargs))
    assert (bound_earlier(1), add(1, third=0)) == (-60, -30)
    assert inspect.signature(add) == signature
    with pytest.raises(TypeError, match="first"):
        add()


def test_what_somebody_else_has_wrapped_is_left_alone():
    def wrap(function):
        return lambda value: function(value)

    library = types.ModuleType("library")
    library.floor = wrapper = wrap(math.floor)
    divert(wrapper, lambda original, value: None)
    rebind(library, "floor", lambda original, value: None)
    assert library.floor is wrapper and wrapper(1.5) == 1
