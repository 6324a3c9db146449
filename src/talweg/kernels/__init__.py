"""From a traced rule to one loop in machine code. Nothing here imports a framework.

A back end translates its own trace of a rule into a `program.Program`. `library.kernel_for` gives
the code that runs it on the touched rows of many tables; `buffers` says what that is called with.
"""
