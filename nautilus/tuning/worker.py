"""A worker process: runs each pickled job that arrives on its input, and pickles the outcome to its output.

It is started by path, so it never imports the user's main module. It ends when its input closes.
"""

import importlib
import os
import pickle
import sys


def serve() -> None:
    jobs, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a compiler prints must not get among the replies
    sys.path[:], modules = pickle.load(jobs)
    for module in modules:
        importlib.import_module(module)
    while jobs.peek(1):
        try:
            reply = True, pickle.loads(pickle.load(jobs))()
        except Exception as error:
            reply = False, str(error) or type(error).__name__
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
    os._exit(0)
