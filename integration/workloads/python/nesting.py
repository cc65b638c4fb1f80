"""Runs `ranking.serve` in a subinterpreter. It needs Python 3.14."""

from concurrent import interpreters

interpreters.create().exec("import ranking; ranking.serve()")
