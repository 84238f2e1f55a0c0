"""The ways of reaching an attribute or a method of one environment."""

from typing import Any

import gymnasium

from safevec._transport.messages import Access, Call
from safevec._worker.wrapper_state import wrappers_of


def perform(env: gymnasium.Env, call: Call) -> Any:
    match call.access:
        case Access.METHOD:
            return env.get_wrapper_attr(call.name)(*call.args, **call.kwargs)
        case Access.GET:
            return env.get_wrapper_attr(call.name)
        case Access.METHOD_OR_GET:
            found = env.get_wrapper_attr(call.name)
            return found(*call.args, **call.kwargs) if callable(found) else found
        case Access.HAS:
            return _has(env, call.name)
        case Access.SET_OUTERMOST:
            setattr(env, call.name, *call.args)
        case Access.SET_WHERE_FOUND:
            env.set_wrapper_attr(call.name, *call.args)
        case Access.IS_WRAPPED:
            classes = (cls for wrapper in wrappers_of(env) for cls in type(wrapper).__mro__)
            return call.name in map(class_name, classes)
    return None


def class_name(cls: type) -> str:
    """Classes are compared by name: sending one would import its module, and perhaps torch, in each worker."""
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__name__}"


def _has(env: gymnasium.Env, name: str) -> bool:
    try:
        env.get_wrapper_attr(name)
    except AttributeError:
        return False
    return True
