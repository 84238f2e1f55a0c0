"""Gives the warnings that a number may be wrong or a file may be lost."""

import warnings

_logged: set[str] = set()


def warn(text: str, stacklevel: int = 1) -> None:
    """Give a ``UserWarning``. If only a filter for all warnings hides it, log it as well.

    Many scripts begin with ``filterwarnings("ignore")`` against their libraries' deprecations. A filter that names
    this warning's text or safevec's modules is a choice, and silences it.
    """
    warnings.warn(text, stacklevel=stacklevel + 1)
    if text not in _logged and _is_hidden_by_a_blanket_filter(text):
        import logging  # A worker has no need of it.

        _logged.add(text)
        logging.getLogger("safevec").warning("safevec: %s", text)


def _is_hidden_by_a_blanket_filter(text: str) -> bool:
    # From Python 3.14 on, each context may have filters of its own.
    filters = warnings._get_filters() if hasattr(warnings, "_get_filters") else warnings.filters
    matching = [
        (action, message is None and module is None)
        for action, message, category, module, _ in filters
        if issubclass(UserWarning, category)
        and (message is None or message.match(text))
        and (module is None or module.match(__name__))
    ]
    is_ignored = bool(matching) and matching[0][0] == "ignore"
    return is_ignored and all(is_blanket for action, is_blanket in matching if action == "ignore")
