"""Prints each public function, class and method of the given modules that lacks some documentation.

A method that overrides another counts as documented by that one, as a callback's hooks are by Keras.
"""

import importlib
import inspect
import re
import sys


def documented_arguments(docstring):
    section = re.search(r"^Args:\n((?: .*\n?)+)", docstring, re.MULTILINE)
    return re.findall(r"^    \*{0,2}(\w+):", section[1], re.MULTILINE) if section else []


def problem(docstring, function):
    if not docstring:
        return "has no docstring"
    parameters = inspect.signature(function).parameters if function else ()
    actual = [name for name in parameters if name not in ("self", "cls")]
    documented = documented_arguments(inspect.cleandoc(docstring))
    return documented != actual and f"takes {actual}, but documents {documented}"


def callables(name, value, package):
    """Yields a name, a docstring, and the function whose arguments that must list."""
    if not inspect.isclass(value):
        yield name, value.__doc__, value
        return
    own = [each for each in value.__mro__ if each.__module__.startswith(package)]
    has_constructor = any("__init__" in vars(each) for each in own)
    yield name, value.__doc__, value.__init__ if has_constructor else None
    for member, method in inspect.getmembers(value, inspect.isroutine):
        first_to_define = [each for each in value.__mro__ if member in vars(each)][-1:]
        if not member.startswith("_") and first_to_define and first_to_define[0] in own:
            yield f"{name}.{member}", getattr(first_to_define[0], member).__doc__, method


checked = 0
for module_name in sys.argv[1:]:
    module, package = importlib.import_module(module_name), module_name.partition(".")[0]
    for name in getattr(module, "__all__", None) or dir(module):
        value = getattr(module, name)
        if not name.startswith("_") and callable(value) and value.__module__.startswith(package):
            for path, docstring, function in callables(f"{module_name}.{name}", value, package):
                checked += 1
                if found := problem(docstring, function):
                    print(path, found)
print(f"{checked} callables")
