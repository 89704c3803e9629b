"""The nursery: does the slow imports once, and then forks a worker for each socket that it is handed.

A worker runs each pickled job that arrives, and pickles the outcome back. Both end when their socket closes. This file
is started by path, so it never imports the user's main module.
"""

import gc
import json
import os
import pickle
import pkgutil
import signal
import socket
import sys
from typing import BinaryIO


def serve(line: BinaryIO) -> None:
    reply: object = os.getpid()
    while True:
        pickle.dump(reply, line)
        line.flush()
        job = pickle.load(line)
        try:
            reply = True, pickle.loads(job)()
        except Exception as error:
            reply = False, str(error) or type(error).__name__


def nurse(requests: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that dead workers are reaped
    while handles := socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=handles[0]) as connection:
            if os.fork() == 0:
                try:
                    os.setsid()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    os.dup2(os.open(os.devnull, os.O_RDONLY), requests.fileno())
                    serve(connection.makefile("rwb"))  # type: ignore[arg-type]
                finally:
                    os._exit(0)


if __name__ == "__main__":
    sys.path[:], preparations = json.loads(sys.argv[1])
    gc.disable()
    for preparation in preparations:
        pkgutil.resolve_name(preparation)()
    gc.freeze()  # or each worker would walk all that was imported, and so copy its pages
    gc.enable()
    nurse(socket.socket(fileno=0))
    os._exit(0)
