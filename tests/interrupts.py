"""Injection of KeyboardInterrupt at a chosen bytecode instruction, which covers every point where Ctrl-C can act."""

import functools
import inspect
import itertools
import sys
import threading
from collections import Counter

_MAX_VISITS = 3  # an instruction is counted this many times at most, which shortens loops
_TOOL_ID = 4  # not reserved by debuggers, coverage or profilers


@functools.cache
def _find_code_objects(module):
    """The code of the module's functions and methods, and of all that is nested in them."""
    namespaces = [module, *filter(inspect.isclass, vars(module).values())]
    functions = [value for namespace in namespaces for value in vars(namespace).values() if inspect.isfunction(value)]
    code_objects = [function.__code__ for function in functions if function.__code__.co_filename == module.__file__]
    for code in code_objects:
        code_objects.extend(filter(inspect.iscode, code.co_consts))
    return code_objects


def call_with_interrupt(function, instruction_index, modules):
    """Interrupt `function()` at that instruction, counting those of `modules`. Return the exception, or None."""
    monitoring, counter = sys.monitoring, itertools.count()
    thread_id, visits = threading.get_ident(), Counter()

    def count_instruction(code, offset):
        if threading.get_ident() != thread_id:
            return None
        visits[id(code), offset] += 1
        if visits[id(code), offset] <= _MAX_VISITS and next(counter) == instruction_index:
            raise KeyboardInterrupt

    monitoring.use_tool_id(_TOOL_ID, __name__)
    monitoring.register_callback(_TOOL_ID, monitoring.events.INSTRUCTION, count_instruction)
    code_objects = [code for module in modules for code in _find_code_objects(module)]
    try:
        for code in code_objects:
            monitoring.set_local_events(_TOOL_ID, code, monitoring.events.INSTRUCTION)
        function()
    except KeyboardInterrupt as interrupt:
        return interrupt  # its traceback keeps the frames alive, as an interactive session does
    finally:
        for code in code_objects:
            monitoring.set_local_events(_TOOL_ID, code, 0)
        monitoring.free_tool_id(_TOOL_ID)
    return None
