"""A `python` for the sweeps and launchers that tests start. It has a server fork the command, as `forks.py` does.

The command gets this process's output, folder, variables and cores. Signals go to it, and its exit code comes back.
"""

import contextlib
import json
import os
import signal
import socket
import sys

FORWARDED = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


def ask(address, words):
    def forward(number, _frame):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"!"], [0, 1, 2])
        server.sendall(json.dumps([words, dict(os.environ), os.getcwd(), [*os.sched_getaffinity(0)]]).encode() + b"\n")
        answers = server.makefile()
        pid = int(answers.readline())
        for number in FORWARDED:
            signal.signal(number, forward)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
        code = int(answers.readline())
    sys.exit(code if code >= 0 else 128 - code)


def serve(listener):
    import forks

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        client, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for number, descriptor in enumerate(socket.recv_fds(client, 1, 3)[1]):
                os.dup2(descriptor, number)
            words, variables, folder, cores = json.loads(client.makefile().readline())
            os.sched_setaffinity(0, cores)
            while words[0] in ("-u", "-B"):
                words.pop(0)
            if not (pid := os.fork()):
                sys.stdin = open(0)  # noqa: SIM115 (multiprocessing had replaced it)
                return forks.run(words, variables, folder)
            with contextlib.suppress(OSError):
                client.sendall(b"%d\n" % pid)
                client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
        client.close()


if __name__ == "__main__":
    ask(sys.argv[1], sys.argv[2:])
