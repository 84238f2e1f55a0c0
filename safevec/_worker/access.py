"""The ways of reaching an attribute or a method of one environment."""

import inspect
from functools import partial
from typing import Any

from safevec._transport.messages import Access, Call
from safevec._worker.layers import find, set_where_found, wrappers_of


def perform(env: Any, call: Call) -> Any:
    match call.access:
        case Access.METHOD:
            return find(env, call.name)(*call.args, **call.kwargs)
        case Access.GET:
            return find(env, call.name)
        case Access.METHOD_OR_GET:
            found = find(env, call.name)
            return found(*call.args, **call.kwargs) if callable(found) else found
        case Access.GET_UNLESS_METHOD:
            found = find(env, call.name)
            return () if inspect.isroutine(found) or isinstance(found, partial) else (found,)
        case Access.HAS:
            return _has(env, call.name)
        case Access.SET_OUTERMOST:
            setattr(env, call.name, *call.args)
        case Access.SET_WHERE_FOUND:
            set_where_found(env, call.name, *call.args)
        case Access.IS_WRAPPED:
            classes = (cls for wrapper in wrappers_of(env) for cls in type(wrapper).__mro__)
            return call.name in map(class_name, classes)
    return None


def class_name(cls: type) -> str:
    """Classes are compared by name: sending one would import its module, and perhaps torch, in each worker."""
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__name__}"


def _has(env: Any, name: str) -> bool:
    try:
        find(env, name)
    except AttributeError:
        return False
    return True
