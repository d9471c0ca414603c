"""Holds the language to each public name of TileLang's releases."""

import inspect
from collections import defaultdict

from listings import calls, listed

import tilewright as tw
import tilewright.language as T
from tilewright.language.refusals import Refusal

# Kernels use these as annotations or for their members, and the listing has the constructors of TVM's nodes.
NEVER_CONSTRUCTED = ("KernelLaunchFrame", "PrimFunc", "Ref")
WRAPPERS = ("*args, **kwargs", "*freduce_args")  # The listing cannot see these functions' own parameters.


def fault(name, member, parameters):
    """What is wrong with a name, if it is not refused by name and does not take these parameters in this order."""
    if isinstance(member, Refusal):
        try:
            member()
        except tw.CompileError as error:
            return None if f"`T.{name}` is not supported: it needs" in error.problem else f"{name}: {error}"
    if parameters is None or parameters.startswith(WRAPPERS) or name in NEVER_CONSTRUCTED:
        return None
    signature = inspect.signature(member)
    try:
        for args, keywords in calls(parameters):
            signature.bind(*args, **keywords)
    except TypeError as error:
        return f"{name}({parameters}): {error}"
    return None


def is_in_order(member, parameters):
    theirs = [word.rstrip("=") for word in parameters.partition("*")[0].split(", ") if word not in ("", "/")]
    ours = [p.name for p in inspect.signature(member).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    return all(a == b for a, b in zip(theirs, ours, strict=False))


def test_each_name_takes_its_parameters_or_is_refused():
    faults = [fault(name, getattr(T, name), parameters) for name, parameters in listed("language")]
    assert not any(faults), "\n".join(filter(None, faults))


def test_positional_parameters_come_in_the_order_of_some_release():
    verdicts = defaultdict(list)
    for name, parameters in listed("language"):
        if parameters and name not in NEVER_CONSTRUCTED and not isinstance(member := getattr(T, name), Refusal):
            verdicts[name].append(is_in_order(member, parameters))
    assert [name for name, each in verdicts.items() if not any(each)] == []


def test_the_check_finds_each_kind_of_fault():
    assert "'b'" in fault("f", lambda a, b: None, "a, c")
    assert "missing" in fault("f", lambda a, b: None, "a, b=")
    assert fault("f", T.ptx_mma, "")
    assert not is_in_order(lambda a, b=0, c=0: None, "a, c=, b=")
