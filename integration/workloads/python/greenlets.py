"""Runs `ranking.serve` in a greenlet. With `resumed`, other calls have since used the stack that started it."""

import sys
from typing import Callable

import greenlet
import ranking


def below(depth: int, call: Callable[[], object]) -> object:
    return max([depth - 1], key=lambda rest: id(below(rest, call))) if depth else call()


def pause_and_serve(pause: Callable[[], object]) -> None:
    pause()
    ranking.serve()


if sys.argv[1] == "resumed":
    worker, pause = greenlet.greenlet(pause_and_serve), greenlet.getcurrent().switch
    below(6, lambda: worker.switch(pause))
    repr([[[[[[[[[[[[[[[[[[[[0.5]]]]]]]]]]]]]]]]]]]])
    worker.switch()
else:
    greenlet.greenlet(ranking.serve).switch()
