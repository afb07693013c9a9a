"""Tells mkdocstrings of the functions that rnnx makes at import: the pointwise ones, aliases, and a tensor's methods.

Its own `force_inspection` cannot do that, because public classes name the module that exports them as their own.
"""

import inspect
import re

import griffe

import rnnx


def _parameter(parameter):
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    return griffe.Parameter(parameter.name, kind=griffe.ParameterKind[parameter.kind.name.lower()], default=default)


def _declare(parent, name, function):
    parameters, text = list(map(_parameter, inspect.signature(function).parameters.values())), inspect.getdoc(function)
    if parent.is_class:  # the first parameter is the tensor itself, whatever its name
        text = re.sub(rf"(?m)^    {parameters.pop(0).name}: .*\n", "", text)
    docstring = griffe.Docstring(text, parser="google", parser_options={"warn_missing_types": False})
    declared = griffe.Function(name, parameters=griffe.Parameters(*parameters), docstring=docstring, parent=parent)
    parent.set_member(name, declared)


def _public_functions(owner):
    return {name: value for name, value in vars(owner).items() if inspect.isfunction(value) and name[0] != "_"}


class RuntimeNames(griffe.Extension):
    def on_package(self, *, pkg, **kwargs):
        functions = _public_functions(rnnx)
        for name, function in functions.items():
            if name not in pkg.members or not pkg[name].has_docstring:
                _declare(pkg, name, function)
        tensor = pkg["Tensor"].final_target
        for name, method in _public_functions(rnnx.Tensor).items():
            if name not in functions and name not in tensor.members:  # the others are described once, as functions
                _declare(tensor, name, method)
        for name, value in vars(rnnx.Tensor).items():
            if isinstance(value, property) and not (name in tensor.members and tensor[name].has_docstring):
                docstring = griffe.Docstring(inspect.getdoc(value))
                tensor.set_member(name, griffe.Attribute(name, docstring=docstring, parent=tensor))
